#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/adapters/adapter_runner.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/gemm/kernels.h"
#include "kernels/cuda/runtime/step_queue.h"
#include "kernels/ops.h"

namespace caravan::cuda {

inline constexpr int kMaxLogitRows = 512;

// An executor's device memory, which all of its steps use.
struct StepWorkspace {
  RopeView rope;
  float* rope_table;        // [max_num_tokens][2 * rope.num_pairs]
  TokenId* sampled_tokens;  // [max_num_samples] The latest step's.
  SplitKvWorkspace split_kv;
  SamplingRowWorkspace* sampling_row_workspaces;  // [kMaxLogitRows]
  SegmentSums* sampling_segments;                 // [kMaxLogitRows][vocabulary segments]
  float* adjusted_logits;                         // [kMaxAdjustedRows][GetAdjustedRowStride]
  float* all_gather_staging;                      // Only with several shards.
};

struct CudaStepContext : StepContext {
  // Keeps the first error in `status`. Errors are unrecoverable.
  void RecordError(cudaError_t error, absl::string_view operation) {
    status.Update(CheckCuda(error, operation));
  }

  const ModelShape* shape = nullptr;
  const StepWorkspace* workspace = nullptr;
  absl::Status status;

  DeviceStep device_step{};
  int num_prefill_tasks = 0;  // Each count sizes an attention kernel's grid; 0 skips the kernel.
  int num_decode_tasks = 0;
  AdapterRunner* adapters = nullptr;  // Null unless a sequence has an adapter.

  // For the sampling phase.
  std::span<const SamplingRequest> requests;
  StepQueue::SampleArrays sample_arrays{};

  // The activations whose quantized copy is in the dispatcher's FP8 buffer, if any. Every operation
  // that writes a GemmInput or that buffer updates this, and every phase starts without it.
  GemmInput fp8_source{};

  std::vector<GemmArgs>* gemm_trace = nullptr;  // If set, receives each GEMM.
};

inline CudaStepContext& ToCudaContext(StepContext& step) {
  return static_cast<CudaStepContext&>(step);
}

}  // namespace caravan::cuda
