#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cpu/adapters/packed_adapter.h"

namespace caravan::cpu {

// One model's loaded adapters, and the computation of their deltas. Not thread-safe.
class AdapterRunner {
 public:
  explicit AdapterRunner(ComputeContext context) : context_(context) {}

  // Returns the number of bytes, which a step commits when it first writes them.
  absl::StatusOr<int64_t> AllocateBuffers(const ModelShape& shape, Arena& arena);

  // See StepExecutor.
  absl::Status LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices);
  void UnloadAdapter(AdapterSlot slot) { adapters_.erase(slot); }

  // Fails if the batch names an empty slot.
  absl::Status BeginStep(const Batch& batch, std::span<const int> sampled_token_indices);

  // Returns LinearTask::row_deltas, which is valid until the next call.
  const float* const* ComputeDeltas(AdapterSite site, GemmInput input, bool is_input_int16,
                                    int num_outputs);

 private:
  const ComputeContext context_;
  std::map<AdapterSlot, std::unique_ptr<PackedAdapter>> adapters_;
  float* deltas_ = nullptr;
  std::vector<float*> worker_scratch_;

  AdapterRows rows_;
  std::vector<AdapterTask> tasks_;
  std::vector<const float*> row_deltas_;
};

}  // namespace caravan::cpu
