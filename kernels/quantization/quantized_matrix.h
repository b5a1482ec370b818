#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/dtype.h"

namespace caravan {

// A group of quantized weights is a multiple of this many columns. An int4 subgroup has this many.
inline constexpr int kSubgroupSize = 32;

// An element of QuantizedMatrix::input_indices for a column whose input is always zero.
inline constexpr int32_t kPaddingInput = -1;

constexpr uint8_t GetSymmetricZeroPoint(DType dtype) {
  return dtype == DType::kInt4 ? 8 : dtype == DType::kInt8 ? 128 : 0;
}

// Quantized weights in host memory, with a row for each output. Every checkpoint format and every
// quantizer produces this form, and each device packs it into its own layout without rounding.
//
//   kInt4  weight = scale * multiplier * (code - zero_point)   Codes and zero points are 0 to 15.
//   kInt8  weight = scale * (code - zero_point)                Both are 0 to 255.
//   kFp8   weight = scale * FromFp8(code)                      No code is a NaN.
struct QuantizedMatrix {
  // Allocates the arrays, with codes that are zero weights, scales of 0 and multipliers of 1. The
  // zero points are 8 or 128. `num_columns` is `num_inputs`, rounded up to whole subgroups.
  static QuantizedMatrix Allocate(DType dtype, int num_rows, int num_inputs, int group_size);

  int num_groups() const { return (num_columns + group_size - 1) / group_size; }
  int num_subgroups() const { return num_columns / kSubgroupSize; }

  uint8_t* GetCodes(size_t row) { return &codes[row * num_columns]; }
  const uint8_t* GetCodes(size_t row) const { return &codes[row * num_columns]; }

  // Whether every zero point is 8 for kInt4 or 128 for kInt8. True for kFp8.
  bool IsSymmetric() const;
  // Writes `num_inputs` weights, in the order of the inputs.
  void DequantizeRow(int row, float* output) const;

  DType dtype;
  int num_rows;
  int num_inputs;
  int num_columns;  // A multiple of kSubgroupSize.
  // A multiple of kSubgroupSize, and at most `num_columns`. A row's last group may be shorter.
  int group_size;

  std::vector<uint8_t> codes;  // [num_rows][num_columns]
  std::vector<float> scales;   // [num_rows][num_groups]
  // For kInt4, [num_rows][num_subgroups]; for kInt8, [num_rows][num_groups]; for kFp8, empty.
  std::vector<uint8_t> zero_points;
  std::vector<uint8_t> multipliers;  // For kInt4, [num_rows][num_subgroups], each from 1 to 16.

  // The input that each column multiplies, or kPaddingInput; [num_columns]. Every input appears
  // once. If empty, column i multiplies input i, and the columns from `num_inputs` on are zero.
  std::vector<int32_t> input_indices;

  // Whether a device may round the activations of kInt8 or kFp8 weights to 8 bits. False for a
  // weight-only checkpoint.
  bool allows_8bit_activations = true;
};

}  // namespace caravan
