#include "kernels/cpu/adapters/packed_adapter.h"

#include <ranges>

#include "base/status.h"
#include "kernels/cpu/gemm/packing.h"

namespace caravan::cpu {

absl::StatusOr<std::unique_ptr<PackedAdapter>> PackedAdapter::Pack(
    ComputeContext context, std::span<const MatrixUpdates> matrices) {
  size_t num_bytes = 0;
  for (const MatrixUpdates& matrix : matrices) {
    for (const LowRankUpdate& update : matrix.updates) num_bytes += update.CountDeviceBytes();
  }
  std::unique_ptr<PackedAdapter> adapter(new PackedAdapter(num_bytes));
  for (const MatrixUpdates& matrix : matrices) {
    RETURN_IF_ERROR(adapter->AppendMatrix(context, matrix));
  }
  return adapter;
}

absl::StatusOr<Matrix> PackedAdapter::AllocateMatrix(DType dtype, int num_outputs, int num_inputs) {
  Matrix matrix = {
      .num_outputs = RoundUp(num_outputs, kMicroPanelColumns),
      .num_inputs = num_inputs,
      .format = {.dtype = dtype, .num_stored_inputs = num_inputs, .group_size = num_inputs}};
  ASSIGN_OR_RETURN(matrix.data,
                   arena_.Allocate<int16_t>(static_cast<size_t>(matrix.num_outputs) * num_inputs));
  return matrix;
}

absl::Status PackedAdapter::AppendMatrix(ComputeContext context, const MatrixUpdates& matrix) {
  const DType dtype = context.kernels.SelectStorageDType(DType::kBf16);
  std::vector<PackedUpdate>& packed_updates = updates_.emplace_back();
  for (const LowRankUpdate& update : matrix.updates) {
    // The gate projection of a gated matrix is padded to whole panels.
    PackedUpdate& packed = packed_updates.emplace_back(PackedUpdate{
        .first_column = matrix.is_gated ? RoundUp(update.first_output, kGateColumnsPerPanel)
                                        : update.first_output,
        .scale = update.scale});
    ASSIGN_OR_RETURN(packed.a, AllocateMatrix(dtype, update.padded_rank(), update.a.num_columns));
    ASSIGN_OR_RETURN(packed.b, AllocateMatrix(dtype, update.b.num_rows, update.padded_rank()));
  }
  // The scales follow all the weights, which the kernel prefetches as one stream.
  const auto pack_matrix = [&](const TensorView& source, Matrix& destination) -> absl::Status {
    if (dtype == DType::kInt16) {
      ASSIGN_OR_RETURN(destination.format.scales, arena_.Allocate<float>(destination.num_outputs));
    }
    PackRows(context, source, destination, [](int row) { return row; });
    return absl::OkStatus();
  };
  for (auto [update, packed] : std::views::zip(matrix.updates, packed_updates)) {
    RETURN_IF_ERROR(pack_matrix(update.a, packed.a));
    RETURN_IF_ERROR(pack_matrix(update.b, packed.b));
  }
  return absl::OkStatus();
}

}  // namespace caravan::cpu
