#pragma once

#include <cstddef>

#include "kernels/quantization/quantized_matrix.h"
#include "kernels/tensor.h"

// Conversions to and from a BlockLayout.

namespace caravan::cpu {

// The largest group size of a BlockLayout within which no scale of `source` changes.
int SelectBlockGroupSize(const QuantizedMatrix& source);

// Stores `row` of `source`, which is int4 or symmetric int8, as `column` of `packed_matrix`.
void PackBlockColumn(const QuantizedMatrix& source, size_t row, int column,
                     const Matrix& packed_matrix);

// Writes the `table.num_inputs` dequantized elements of `column` to `output`.
void UnpackInt8BlockColumn(const Matrix& table, int column, float* output);

}  // namespace caravan::cpu
