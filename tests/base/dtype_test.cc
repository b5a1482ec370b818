#include "base/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;

// Decodes a binary16 value directly from its definition in IEEE 754.
float DecodeFp16Reference(int bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  const float sign = bits >> 15 == 1 ? -1 : 1;
  if (exponent == 31) return fraction == 0 ? sign * INFINITY : NAN;
  if (exponent == 0) return sign * std::ldexp(static_cast<float>(fraction), -24);
  return sign * std::ldexp(static_cast<float>(1024 + fraction), exponent - 25);
}

TEST(DTypeTest, ConvertsEveryFp16ValueExactly) {
  std::vector<uint16_t> bit_patterns(1 << 16);
  std::iota(bit_patterns.begin(), bit_patterns.end(), 0);
  const TensorView view{DType::kFp16, 1, 1 << 16,
                        reinterpret_cast<std::byte*>(bit_patterns.data())};
  std::vector<float> values(bit_patterns.size());
  view.ReadRow(0, values.data());
  for (const uint16_t bits : bit_patterns) {
    const float expected = DecodeFp16Reference(bits);
    if (std::isnan(expected)) {
      ASSERT_TRUE(std::isnan(values[bits])) << bits;
    } else {
      ASSERT_EQ(std::bit_cast<uint32_t>(values[bits]), std::bit_cast<uint32_t>(expected)) << bits;
    }
  }
}

TEST(DTypeTest, Bf16RoundsToNearestWithTiesToEven) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    if (!std::isfinite(FromBf16(static_cast<Bf16>(bits)))) continue;
    const auto round_to_bf16 = [&](uint32_t low_bits) {
      return static_cast<int>(
          ToBf16(std::bit_cast<float>((static_cast<uint32_t>(bits) << 16) | low_bits)));
    };
    ASSERT_EQ(round_to_bf16(0), bits);
    ASSERT_EQ(round_to_bf16(0x7fff), bits);
    ASSERT_EQ(round_to_bf16(0x8000), bits + bits % 2);
    ASSERT_EQ(round_to_bf16(0x8001), bits + 1);
  }
}

TEST(DTypeTest, Bf16PreservesInfinityAndNan) {
  EXPECT_EQ(FromBf16(ToBf16(INFINITY)), INFINITY);
  EXPECT_EQ(FromBf16(ToBf16(-INFINITY)), -INFINITY);
  for (const uint32_t nan_bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(FromBf16(ToBf16(std::bit_cast<float>(nan_bits))))) << nan_bits;
  }
}

template <typename T>
void ExpectSecondRowIsThreeAndMinusFour(DType dtype, const std::array<T, 4>& matrix) {
  alignas(T) std::array<std::byte, 1 + 4 * sizeof(T)> bytes;
  std::memcpy(&bytes[1], matrix.data(), sizeof(matrix));
  const TensorView view{dtype, 2, 2, &bytes[1]};
  std::array<float, 2> fp32_values;
  std::array<Bf16, 2> bf16_values;
  view.ReadRow(1, fp32_values.data());
  view.ReadRow(1, bf16_values.data());
  EXPECT_THAT(fp32_values, ElementsAre(3, -4));
  EXPECT_THAT(bf16_values, ElementsAre(Bf16{0x4040}, Bf16{0xc080}));
}

TEST(DTypeTest, ReadsUnalignedRowsOfEachDType) {
  ExpectSecondRowIsThreeAndMinusFour<float>(DType::kFp32, {0, 0, 3, -4});
  ExpectSecondRowIsThreeAndMinusFour<uint16_t>(DType::kBf16, {0, 0, 0x4040, 0xc080});
  ExpectSecondRowIsThreeAndMinusFour<uint16_t>(DType::kFp16, {0, 0, 0x4200, 0xc400});
}

}  // namespace
}  // namespace caravan
