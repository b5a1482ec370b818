#pragma once

#include <string>
#include <vector>

#include "kernels/cuda/communicator.h"
#include "kernels/cuda/gemm/dispatcher.h"
#include "kernels/cuda/runtime/graph_cache.h"
#include "kernels/cuda/runtime/uploader.h"
#include "kernels/cuda/step_context.h"
#include "kernels/step_executor.h"

namespace caravan::cuda {

// The resources shared by a device's executors.
struct DeviceResources {
  cudaStream_t stream;
  int num_multiprocessors;
  bool uses_graphs;
  DeviceArena& arena;
  Uploader& uploader;
  GemmDispatcher& dispatcher;
  CudaCommunicator* communicator;  // Null for a single shard.
  std::atomic<int64_t>& adapter_bytes;
};

// The forward pass of a step that is small or mostly decodes is padded, and replays a CUDA graph.
// Sampling is launched directly, with only the passes that the step needs.
class CudaExecutor final : public StepExecutor {
 public:
  CudaExecutor(const DeviceResources& device, const ModelShape& shape);
  ~CudaExecutor() override;

  absl::Status InitializeWorkspace();

  absl::StatusOr<std::string> WarmUp(Phase forward, Phase sampling) override;
  absl::Status LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices) override {
    return adapters_.LoadAdapter(slot, matrices);
  }
  absl::Status UnloadAdapter(AdapterSlot slot) override { return adapters_.UnloadAdapter(slot); }
  absl::Status CopyBlocks(std::span<const BlockCopy> copies, KvPool& pool) override;
  absl::Status SubmitForward(const Batch& batch, KvPool& pool, Phase forward) override;
  absl::Status SubmitSampling(const Batch& batch, Phase sampling) override;
  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override;

 private:
  absl::Status AllocateRopeBuffers();
  absl::Status RunWarmUpStep(int num_tokens, KvPool& pool, Phase forward, Phase sampling);
  absl::StatusOr<int> CaptureGraphs(Phase forward);

  int PadToGraphSize(int num_tokens) const;
  void PrepareGraphContext(GraphCache::Key key);
  absl::Status RunPhase(Phase phase);
  // Records `status`, and returns the first error of any shard.
  absl::Status SynchronizeShards(const absl::Status& status = absl::OkStatus());

  const DeviceResources device_;
  const ModelShape shape_;
  AttentionPlanner planner_;
  SampledTokens sampled_tokens_;
  StepQueue queue_;
  GraphCache graphs_;
  AdapterRunner adapters_;
  StepWorkspace workspace_{};
  CudaStepContext context_;
};

}  // namespace caravan::cuda
