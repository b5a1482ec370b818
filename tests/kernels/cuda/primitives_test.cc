// Checks each primitive against its description in primitives.cuh. On a GPU, this checks the
// emulation's interpretation of the PTX ISA.

#include <array>
#include <cmath>
#include <numeric>

#include "kernels/cuda/gemm/weight_layout.h"
#include "tests/kernels/cuda/primitive_kernels.h"
#include "tests/kernels/cuda/test_stream.h"
#include "tests/kernels/device_harness.h"

namespace caravan::cuda {
namespace {

// A lane's fragment of the 8 x 8 matrix at (row, column).
uint32_t GetFragment(const HostMatrix& matrix, int row, int column, int lane) {
  const auto get_element = [&](int i) -> uint32_t {
    return static_cast<uint32_t>(ToBf16(matrix.at(row + lane / 4, column + 2 * (lane % 4) + i)));
  };
  return get_element(0) | get_element(1) << 16;
}

class PrimitiveTest : public testing::Test {
 protected:
  TestStream stream_;
};

LABEL_SUITE(PrimitiveTest, kComputeSanitizerLabel);
LABEL_SUITE(MmaTest, kComputeSanitizerLabel);

TEST_F(PrimitiveTest, Exp2IsAccurateAndExactForSpecialValues) {
  std::vector<float> exponents = HostMatrix::MakeRandom(1, 32, 1, 40).values;
  exponents[0] = 0;
  exponents[1] = -INFINITY;
  exponents[2] = -3e38F;
  exponents[3] = NAN;
  float* const data = stream_.UploadVector(exponents);
  ASSERT_EQ(RunExp2(stream_.get(), data), cudaSuccess);
  const std::vector<float> results = stream_.DownloadVector(data, 32);
  EXPECT_THAT(std::span(results).first(4), testing::ElementsAre(1, 0, 0, testing::IsNan()));
  for (int i = 4; i < 32; ++i) EXPECT_FLOAT_EQ(results[i], std::exp2(exponents[i]));
}

TEST_F(PrimitiveTest, PackBf16RoundsToNearestEvenAndKeepsTheOrder) {
  std::vector<float> values(64);
  for (int i = 0; i < 64; ++i) values[i] = (i % 3 == 0 ? -1 : 1) * (1 + i * 0x1p-9F);
  Bf16* const output = stream_.AllocateArray<Bf16>(64);
  ASSERT_EQ(RunPackBf16(stream_.get(), stream_.UploadVector(values), output), cudaSuccess);
  const std::vector<Bf16> results = stream_.DownloadVector(output, 64);
  for (int i = 0; i < 64; ++i) EXPECT_EQ(results[i], ToBf16(values[i])) << i;
}

TEST_F(PrimitiveTest, PackFp8RoundsToNearestEvenAndSaturates) {
  std::vector<float> values = {0, kMaxFp8, 465, 1e30F, -INFINITY, 0x1p-11F, 1e-40F, -kMaxFp8};
  std::vector<int> expected = {0, 0x7e, 0x7e, 0x7e, 0xfe, 0, 0, 0xfe};
  for (int code = 0; code < 0x7e; ++code) {
    const float midpoint =
        std::midpoint(FromFp8(static_cast<Fp8>(code)), FromFp8(static_cast<Fp8>(code + 1)));
    values.append_range(std::array{midpoint * 0.999F, midpoint, midpoint * 1.001F, -midpoint});
    expected.append_range(std::array{code, code + code % 2, code + 1, 0x80 + code + code % 2});
  }
  Fp8* const output = stream_.AllocateArray<Fp8>(512);
  ASSERT_EQ(RunPackFp8(stream_.get(), stream_.UploadVector(values), 512, output), cudaSuccess);
  const std::vector<Fp8> results = stream_.DownloadVector(output, 512);
  for (int i = 0; i < 512; ++i) EXPECT_EQ(std::to_underlying(results[i]), expected[i]) << values[i];
}

// This relies on FmaBf16Pairs keeping subnormal operands.
TEST_F(PrimitiveTest, WeightConversionIsExactForAllCodesAndZeroPoints) {
  std::vector<uint8_t> codes(512);
  for (int i = 0; i < 512; ++i) codes[i] = i * 37 + i / 256;
  const auto get_expected_weight = [&](DType dtype, int zero_point, int i) -> float {
    if (dtype == DType::kFp8) return FromFp8(Fp8{codes[i]});
    if (dtype == DType::kInt8) return (codes[i] - zero_point) * kIntegerWeightUnit;
    const int bit_offset = GetInt4BitOffset(i % 8);
    const int code = codes[i / 8 * 8 + bit_offset / 8] >> bit_offset % 8 & 15;
    const int level = (zero_point % 16 + 1) * (code - zero_point / 16);
    return level * kIntegerWeightUnit;
  };
  Bf16* const output = stream_.AllocateArray<Bf16>(256 * 512);
  for (const DType dtype : {DType::kInt4, DType::kInt8, DType::kFp8}) {
    ASSERT_EQ(RunConvertWeights(stream_.get(), dtype, stream_.UploadVector(codes), output),
              cudaSuccess);
    const std::vector<Bf16> results = stream_.DownloadVector(output, 256 * 512);
    for (int i = 0; i < 256 * 512; ++i) {
      if (dtype == DType::kFp8 && codes[i % 512] % 128 == 127) continue;  // No weight is a NaN.
      ASSERT_EQ(FromBf16(results[i]), get_expected_weight(dtype, i / 512, i % 512))
          << GetDTypeName(dtype) << ", zero_point " << i / 512 << ", index " << i % 512;
    }
  }
}

TEST_F(PrimitiveTest, StoresOfEarlierKernelsAreVisibleToPdlKernel) {
  float* const counters = stream_.UploadVector(std::vector<float>(32));
  ASSERT_EQ(RunPdlKernels(stream_.get(), 20, counters), cudaSuccess);
  EXPECT_THAT(stream_.DownloadVector(counters, 32), testing::Each(20));
}

TEST_F(PrimitiveTest, LdMatrixMatchesFragmentLayout) {
  std::vector<Bf16> rows(32 * 8);
  for (int i = 0; i < rows.size(); ++i)
    rows[i] = static_cast<Bf16>(std::to_underlying(ToBf16(1)) + i);
  for (const bool is_transposed : {false, true}) {
    auto* const lanes = stream_.AllocateArray<LaneRegisters>(32);
    ASSERT_EQ(RunLdMatrixX4(stream_.get(), stream_.UploadVector(rows), is_transposed, lanes),
              cudaSuccess);
    const std::vector<LaneRegisters> results = stream_.DownloadVector(lanes, 32);
    for (int matrix_index = 0; matrix_index < 4; ++matrix_index) {
      HostMatrix matrix = {8, 8, std::vector<float>(64)};
      for (int i = 0; i < 64; ++i) {
        (is_transposed ? matrix.at(i % 8, i / 8) : matrix.at(i / 8, i % 8)) =
            FromBf16(rows[(8 * matrix_index + i / 8) * 5 % 32 * 8 + i % 8]);
      }
      for (int lane = 0; lane < 32; ++lane) {
        ASSERT_EQ(results[lane].fragments[matrix_index], GetFragment(matrix, 0, 0, lane))
            << "matrix " << matrix_index << ", lane " << lane << ", transposed " << is_transposed;
      }
    }
  }
}

class MmaTest : public PrimitiveTest {
 protected:
  HostMatrix RunMma(const HostMatrix& a, const HostMatrix& b, HostMatrix sum) {
    const auto get_element = [&](int lane, int i) -> float& {
      return sum.at(lane / 4 + i / 2 * 8, 2 * (lane % 4) + i % 2);
    };
    std::vector<LaneRegisters> lanes;
    lanes.reserve(32);
    for (int lane = 0; lane < 32; ++lane) {
      lanes.push_back({{GetFragment(a, 0, 0, lane), GetFragment(a, 8, 0, lane),
                        GetFragment(a, 0, 8, lane), GetFragment(a, 8, 8, lane)},
                       {GetFragment(b, 0, 0, lane), GetFragment(b, 0, 8, lane)},
                       {get_element(lane, 0), get_element(lane, 1), get_element(lane, 2),
                        get_element(lane, 3)}});
    }
    LaneRegisters* const data = stream_.UploadVector(lanes);
    EXPECT_EQ(RunMmaM16N8K16(stream_.get(), data), cudaSuccess);
    lanes = stream_.DownloadVector(data, 32);
    for (int i = 0; i < 32 * 4; ++i) get_element(i / 4, i % 4) = lanes[i / 4].sum[i % 4];
    return sum;
  }
};

TEST_F(MmaTest, MatchesTheReference) {
  const HostMatrix a = HostMatrix::MakeRandom(16, 16, 1);
  const HostMatrix b = HostMatrix::MakeRandom(8, 16, 2);
  const HostMatrix accumulator = HostMatrix::MakeRandom(16, 8, 3);
  const HostMatrix sum = RunMma(a, b, accumulator);
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 8; ++column) {
      double expected = accumulator.at(row, column);
      for (int k = 0; k < 16; ++k) expected += a.at(row, k) * b.at(column, k);
      ASSERT_NEAR(sum.at(row, column), expected, 17 * 17 * 2 * kFloatError);
    }
  }
}

// Attention's batch invariance relies on this: a masked token has probability 0 for any value
// vector.
TEST_F(MmaTest, ZeroProductsLeaveResultBitwiseIdentical) {
  HostMatrix a = HostMatrix::MakeRandom(16, 16, 1);
  HostMatrix zeroed_operand = HostMatrix::MakeRandom(8, 16, 2);
  HostMatrix large_operand = zeroed_operand;
  for (int k = 9; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) a.at(row, k) = 0;
    for (int row = 0; row < 8; ++row)
      zeroed_operand.at(row, k) = 0, large_operand.at(row, k) = 0x1p120F;
  }
  HostMatrix accumulator = HostMatrix::MakeRandom(16, 8, 3);
  for (float& value : accumulator.values) value /= 3;
  EXPECT_EQ(RunMma(a, large_operand, accumulator).values,
            RunMma(a, zeroed_operand, accumulator).values);
  std::ranges::fill(a.values, 0);
  EXPECT_EQ(RunMma(a, large_operand, accumulator).values, accumulator.values);
}

TEST_F(PrimitiveTest, AsyncCopiesLoadDataOrZeros) {
  const std::vector<float> values = HostMatrix::MakeRandom(64, 4, 1).values;
  float* const data = stream_.UploadVector(values);
  ASSERT_EQ(RunCopyAsync(stream_.get(), data), cudaSuccess);
  const std::vector<float> results = stream_.DownloadVector(data, 256);
  for (int i = 0; i < 256; ++i) {
    const int vector_index = 63 - i / 4;
    ASSERT_EQ(results[i], vector_index % 3 == 0 ? 0 : values[4 * vector_index + i % 4]) << i;
  }
}

TEST_F(PrimitiveTest, ReductionsBroadcastToEveryThread) {
  std::vector<float> values(128);
  for (int i = 0; i < 128; ++i) values[i] = i * 37 % 128;
  float* const data = stream_.UploadVector(values);
  ASSERT_EQ(RunReductions(stream_.get(), data), cudaSuccess);
  const std::vector<float> results = stream_.DownloadVector(data, 128);
  for (int i = 0; i < 128; ++i) {
    const auto lane_group_begin = values.begin() + i / 4 * 4;
    ASSERT_EQ(results[i], std::reduce(lane_group_begin, lane_group_begin + 4) + 127) << i;
  }
}

}  // namespace
}  // namespace caravan::cuda
