#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace caravan {

// kFp8 is E4M3, with no infinities and a maximum of kMaxFp8.
enum class DType { kBf16, kFp16, kFp32, kInt16, kInt8, kInt4, kFp8 };

constexpr int GetDTypeBits(DType dtype) {
  if (dtype == DType::kInt4) return 4;
  return dtype == DType::kFp32 ? 32 : dtype == DType::kInt8 || dtype == DType::kFp8 ? 8 : 16;
}

// In bytes. `dtype` is not kInt4.
constexpr int GetDTypeSize(DType dtype) { return GetDTypeBits(dtype) / 8; }

// The lower-case name, such as "bf16".
const char* GetDTypeName(DType dtype);

// bfloat16: the high 16 bits of a float.
enum class Bf16 : uint16_t {};

constexpr float FromBf16(Bf16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value) << 16);
}

// Rounds to nearest, ties to even.
constexpr Bf16 ToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return Bf16{0x7fc0};  // Rounding could carry a NaN to 0.
  return static_cast<Bf16>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

enum class Fp8 : uint8_t {};

inline constexpr float kMaxFp8 = 448;

// `value` is not a NaN, whose low seven bits are all set.
constexpr float FromFp8(Fp8 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7f;
  const float absolute_value = magnitude < 8
                                   ? static_cast<float>(magnitude) * 0x1p-9F
                                   : std::bit_cast<float>((magnitude << 20) + (120 << 23));
  return bits == magnitude ? absolute_value : -absolute_value;
}

// Rounds to nearest, ties to even, and saturates. A NaN saturates too.
constexpr Fp8 ToFp8(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 24 & 0x80;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude >= std::bit_cast<uint32_t>(kMaxFp8)) return static_cast<Fp8>(sign | 0x7e);
  if (magnitude < std::bit_cast<uint32_t>(0x1p-6F)) {
    // The sum's last place is 2^-9, the spacing of the subnormals.
    const float sum = std::bit_cast<float>(magnitude) + 0x1p14F;
    return static_cast<Fp8>(sign | (std::bit_cast<uint32_t>(sum) & 0xf));
  }
  return static_cast<Fp8>(sign | (magnitude + 0x7ffff + (magnitude >> 20 & 1) - (120 << 23)) >> 20);
}

// A non-owning view of a row-major matrix, at any alignment. A vector has one row.
struct TensorView {
  static TensorView FromSpan(std::span<const float> vector) {
    return {DType::kFp32, 1, static_cast<int>(vector.size()), std::as_bytes(vector).data()};
  }

  TensorView SliceRows(int start_row, int row_count) const;
  TensorView SliceColumns(int start_column, int column_count) const;

  // Each writes `num_columns` values.
  void ReadRow(int row, float* output) const;
  void ReadRow(int row, Bf16* output) const;

  DType dtype;
  int num_rows;
  int num_columns;
  const std::byte* data;
  int stride = num_columns;  // In elements.
};

}  // namespace caravan
