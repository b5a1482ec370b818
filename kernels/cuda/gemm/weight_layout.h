#pragma once

#include <algorithm>
#include <type_traits>

#include "base/numbers.h"
#include "kernels/tensor.h"

// On a GPU, a Matrix has a row for each output, as in the checkpoint, so that cuBLASLt reads bf16
// and FP8 weights in place. In a quantized matrix:
//
//   data         8-bit codes are in order. Each 32-bit word of int4 codes has eight inputs; see
//                GetInt4BitOffset.
//   group_size   A power of two, so other groups are split. The last group may be shorter.
//   scales       [outputs][groups]. For integers, divided by kIntegerWeightUnit.
//   zero_points  For kInt8, [outputs][groups]. For kInt4, a byte for each output and each
//                kInt4ChunkInputs inputs: 16 * zero_point + multiplier - 1.

namespace caravan::cuda {

// Every row of activations starts at a multiple of kRowAlignment elements, and cuBLASLt's fast
// kernels compute a multiple of that many outputs.
inline constexpr int kRowAlignment = 8;
// Zero rows pad a matrix to a multiple of this many outputs, which FP8 GEMMs compute.
inline constexpr int kOutputAlignment = 16;

// The number of int4 codes in a 16-byte load.
inline constexpr int kInt4ChunkInputs = 32;

// The kernels convert the integer weight 1 to this bf16 value; see weight_conversion.cuh.
inline constexpr float kIntegerWeightUnit = 0x1p-10F;

// Two consecutive inputs are in the two halves of the word, as they are in a pair of bf16.
constexpr int GetInt4BitOffset(int index_in_word) {
  return index_in_word / 2 * 4 + index_in_word % 2 * 16;
}

// A multiple of 16.
constexpr int GetWeightRowBytes(const Matrix& matrix) {
  const WeightFormat& format = matrix.format;
  return format.dtype == DType::kBf16 ? RoundUp(matrix.num_inputs, kRowAlignment) * sizeof(Bf16)
                                      : format.num_stored_inputs / 8 * GetDTypeBits(format.dtype);
}

constexpr uint8_t* GetWeightRow(const Matrix& matrix, size_t output) {
  return static_cast<uint8_t*>(matrix.data) + output * GetWeightRowBytes(matrix);
}

constexpr int GetScalesPerRow(const WeightFormat& format) {
  return CeilDiv(format.num_stored_inputs, format.group_size);
}

constexpr int GetZeroPointsPerRow(const WeightFormat& format) {
  if (format.dtype == DType::kInt4) return format.num_stored_inputs / kInt4ChunkInputs;
  return format.dtype == DType::kInt8 ? GetScalesPerRow(format) : 0;
}

// Calls `function` with a std::integral_constant of `dtype`, which is kInt4, kInt8 or kFp8.
template <typename Function>
auto DispatchQuantizedType(DType dtype, Function function) {
  if (dtype == DType::kInt4) return function(std::integral_constant<DType, DType::kInt4>());
  if (dtype == DType::kInt8) return function(std::integral_constant<DType, DType::kInt8>());
  return function(std::integral_constant<DType, DType::kFp8>());
}

// At most `max_num_outputs` outputs, from `first_output` on.
inline Matrix SliceOutputs(Matrix matrix, int first_output, int max_num_outputs) {
  matrix.data = GetWeightRow(matrix, first_output);
  matrix.num_outputs = std::min(max_num_outputs, matrix.num_outputs - first_output);
  if (WeightFormat& format = matrix.format; format.dtype != DType::kBf16) {
    format.scales += static_cast<size_t>(first_output) * GetScalesPerRow(format);
    format.zero_points += static_cast<size_t>(first_output) * GetZeroPointsPerRow(format);
  }
  return matrix;
}

}  // namespace caravan::cuda
