#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "base/dtype.h"
#include "kernels/cpu/runtime/arena.h"
#include "kernels/cpu/runtime/compute_context.h"
#include "kernels/device.h"

namespace caravan::cpu {

// Each packs a matrix into `arena`, as Device::LoadMatrix does. A source row becomes a packed
// column. The gate and up columns of a gated matrix are interleaved within each panel.
absl::StatusOr<Matrix> PackMatrix(ComputeContext context, std::span<const TensorView> parts,
                                  MatrixKind kind, Arena& arena);
absl::StatusOr<Matrix> PackMatrix(ComputeContext context, const QuantizedMatrix& source,
                                  MatrixKind kind, Arena& arena);

// Packs the rows of `source` into a zeroed 16-bit matrix, which may have more inputs.
void PackRows(ComputeContext context, const TensorView& source, const Matrix& matrix,
              absl::FunctionRef<int(int row)> get_column);

// Writes the `table.num_inputs` dequantized elements of `column` to `output`. `table` has a format
// that Ops::EmbedTokens accepts.
void UnpackColumn(const Matrix& table, int column, float* output);

}  // namespace caravan::cpu
