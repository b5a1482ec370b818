#pragma once

#include <string>

#include "kernels/cpu/runtime/arena.h"
#include "kernels/cpu/step_context.h"
#include "kernels/step_executor.h"

namespace caravan::cpu {

// Runs each phase on the calling thread, so one step is in flight at a time.
class CpuExecutor final : public StepExecutor {
 public:
  CpuExecutor(ComputeContext context, ModelShape shape)
      : thread_pool_(context.thread_pool), shape_(std::move(shape)), adapters_(context) {}

  absl::Status AllocateScratch(Arena& arena);
  // See AdapterRunner::AllocateBuffers.
  absl::StatusOr<int64_t> AllocateAdapterBuffers(Arena& arena) {
    return shape_.adapters.num_matrices == 0 ? 0 : adapters_.AllocateBuffers(shape_, arena);
  }

  absl::StatusOr<std::string> WarmUp(Phase /*forward*/, Phase /*sampling*/) override { return ""; }
  absl::Status LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices) override {
    return adapters_.LoadAdapter(slot, matrices);
  }
  absl::Status UnloadAdapter(AdapterSlot slot) override {
    adapters_.UnloadAdapter(slot);
    return absl::OkStatus();
  }
  absl::Status CopyBlocks(std::span<const BlockCopy> copies, KvPool& pool) override {
    static_cast<PagedKvPool&>(pool).CopyBlocks(thread_pool_, copies);
    return absl::OkStatus();
  }
  absl::Status SubmitForward(const Batch& batch, KvPool& pool, Phase forward) override;
  absl::Status SubmitSampling(const Batch& batch, Phase sampling) override;
  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override {
    return context_.results;
  }

 private:
  ThreadPool& thread_pool_;
  const ModelShape shape_;
  std::vector<int> token_indices_;  // 0, 1, 2, ...
  AdapterRunner adapters_;
  CpuStepContext context_;
};

}  // namespace caravan::cpu
