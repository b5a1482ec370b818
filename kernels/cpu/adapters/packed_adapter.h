#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cpu/adapters/adapter_task.h"
#include "kernels/cpu/runtime/arena.h"
#include "kernels/cpu/runtime/compute_context.h"

namespace caravan::cpu {

// One adapter's weights. The destructor returns their memory to the system.
class PackedAdapter {
 public:
  static absl::StatusOr<std::unique_ptr<PackedAdapter>> Pack(
      ComputeContext context, std::span<const MatrixUpdates> matrices);

  std::span<const PackedUpdate> GetUpdates(int matrix_index) const {
    return updates_[matrix_index];
  }

 private:
  explicit PackedAdapter(size_t num_bytes) : arena_(num_bytes) {}

  // Returns a zeroed matrix without scales.
  absl::StatusOr<Matrix> AllocateMatrix(DType dtype, int num_outputs, int num_inputs);
  absl::Status AppendMatrix(ComputeContext context, const MatrixUpdates& matrix);

  Arena arena_;
  std::vector<std::vector<PackedUpdate>> updates_;  // [matrices]
};

}  // namespace caravan::cpu
