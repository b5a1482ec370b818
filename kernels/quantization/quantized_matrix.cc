#include "kernels/quantization/quantized_matrix.h"

#include <algorithm>

#include "base/numbers.h"

namespace caravan {
namespace {

float DequantizeWeight(const QuantizedMatrix& matrix, size_t row, int column) {
  const size_t group = row * matrix.num_groups() + column / matrix.group_size;
  const size_t subgroup = row * matrix.num_subgroups() + column / kSubgroupSize;
  const uint8_t code = matrix.GetCodes(row)[column];
  const float scale = matrix.scales[group];
  if (matrix.dtype == DType::kFp8) return scale * FromFp8(Fp8{code});
  if (matrix.dtype == DType::kInt8) return scale * (code - matrix.zero_points[group]);
  return scale * (matrix.multipliers[subgroup] * (code - matrix.zero_points[subgroup]));
}

}  // namespace

QuantizedMatrix QuantizedMatrix::Allocate(DType dtype, int num_rows, int num_inputs,
                                          int group_size) {
  const int num_columns = RoundUp(num_inputs, kSubgroupSize);
  QuantizedMatrix matrix = {
      .dtype = dtype,
      .num_rows = num_rows,
      .num_inputs = num_inputs,
      .num_columns = num_columns,
      .group_size = RoundUp(std::min(group_size, num_columns), kSubgroupSize)};
  const uint8_t zero_point = GetSymmetricZeroPoint(dtype);
  const size_t row_count = num_rows;
  matrix.codes.assign(row_count * num_columns, zero_point);
  matrix.scales.resize(row_count * matrix.num_groups());
  if (dtype == DType::kInt8) matrix.zero_points.assign(matrix.scales.size(), zero_point);
  if (dtype == DType::kInt4) {
    matrix.zero_points.assign(row_count * matrix.num_subgroups(), zero_point);
    matrix.multipliers.assign(matrix.zero_points.size(), 1);
  }
  return matrix;
}

bool QuantizedMatrix::IsSymmetric() const {
  return std::ranges::count(zero_points, GetSymmetricZeroPoint(dtype)) == std::ssize(zero_points);
}

void QuantizedMatrix::DequantizeRow(int row, float* output) const {
  for (int column = 0; column < num_columns; ++column) {
    const int input = input_indices.empty() ? column : input_indices[column];
    if (input != kPaddingInput && input < num_inputs) {
      output[input] = DequantizeWeight(*this, row, column);
    }
  }
}

}  // namespace caravan
