#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/cuda/attention/planner.h"
#include "kernels/cuda/device_step.h"
#include "kernels/cuda/runtime/resources.h"
#include "kernels/cuda/sampling/sampling.h"
#include "kernels/sampled_tokens.h"

namespace caravan::cuda {

// Transfers batches to the device and results back. Each step in flight has its own pinned memory.
// One buffer on the device is enough, because the stream overwrites it only after the previous
// step.
class StepQueue {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  // The sampling phase's inputs and outputs, for all of a step's samples.
  struct SampleArrays {
    const int* gathered_rows;
    const SamplingRequest* requests;
    // See SamplingArgs.
    const SampleAdjustments* sample_adjustments;
    const LogitAdjustment* adjustments;
    const BitmaskWord* token_bitmasks;
    SampleResult* results;
  };

  explicit StepQueue(cudaStream_t stream) : stream_(stream) {}

  absl::Status AllocateBuffers(const ModelShape& shape, int max_tasks, DeviceArena& arena);

  DeviceStep GetDeviceStep(int num_padded_tokens) const;

  // A step is BeginStep, its forward pass, UploadAdjustments, its sampling, and EndStep. BeginStep
  // transfers the batch in one copy.
  absl::Status BeginStep(const Batch& batch, const AttentionPlan& plan,
                         const SampledTokens& sampled_tokens, int num_padded_tokens,
                         std::byte* kv_pool);
  absl::StatusOr<SampleArrays> UploadAdjustments(const Batch& batch);
  absl::Status EndStep();

  struct SubmittedStep {
    cudaEvent_t end_event;
    std::span<const SampleResult> results;  // Valid once `end_event` has completed.
  };

  absl::StatusOr<SubmittedStep> PopOldestStep();

 private:
  struct Slot {
    PinnedBuffer metadata;
    PinnedBuffer sample_adjustments;
    PinnedBuffer adjustments;
    PinnedBuffer token_bitmasks;
    PinnedBuffer results;
    size_t num_samples = 0;
    Event end_event;
  };

  cudaStream_t stream_;
  std::byte* device_buffer_ = nullptr;
  size_t capacity_bytes_ = 0;
  size_t max_num_samples_ = 0;
  std::array<Slot, kMaxStepsInFlight> slots_;
  SampleArrays sample_arrays_{};  // For the current step.
  int64_t num_submitted_steps_ = 0;
  int64_t num_popped_steps_ = 0;
};

}  // namespace caravan::cuda
