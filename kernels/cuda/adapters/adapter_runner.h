#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/adapters/kernels.h"
#include "kernels/cuda/runtime/step_queue.h"
#include "kernels/cuda/runtime/uploader.h"
#include "kernels/ops.h"

namespace caravan::cuda {

// One model's loaded adapters, and the tiles of its current step. Not thread-safe.
class AdapterRunner {
 public:
  // `loaded_bytes` counts the adapters' device memory.
  AdapterRunner(cudaStream_t stream, Uploader& uploader, std::atomic<int64_t>& loaded_bytes)
      : stream_(stream), uploader_(uploader), loaded_bytes_(loaded_bytes) {}

  absl::Status AllocateBuffers(const ModelShape& shape, DeviceArena& arena);

  // See StepExecutor.
  absl::Status LoadAdapter(AdapterSlot slot, std::span<const MatrixUpdates> matrices);
  absl::Status UnloadAdapter(AdapterSlot slot);

  // Transfers the step's tiles. Must follow StepQueue::BeginStep, which limits the steps in flight.
  absl::Status BeginStep(const Batch& batch, std::span<const int> sampled_token_indices);

  // Applies the updates of `layer`, and calls `run_gemm` once for the base matrix. A gated layer's
  // deltas become biases of each row, so the rows of the base model take the same path as in a
  // step without adapters.
  absl::Status RunLinearLayer(const LinearLayer& layer,
                              absl::FunctionRef<void(GatedBias bias)> run_gemm);

 private:
  // The start of a step's buffer, which its tiles follow.
  struct alignas(AdapterTile) TileHeader {
    std::array<AdapterTileRange, kNumRowSets> ranges;
  };

  // One allocation: a DeviceMatrixUpdates for each matrix, and then the weights.
  struct DeviceAdapter {
    UniqueHandle<void*, cudaFree> memory;
    int64_t num_bytes;
  };

  absl::Status UploadAdapter(std::span<const MatrixUpdates> matrices, std::byte* memory);
  // Pads `source` with zeros.
  absl::Status UploadPadded(const TensorView& source, int num_rows, int num_columns,
                            Bf16* destination);

  cudaStream_t stream_;
  Uploader& uploader_;
  std::atomic<int64_t>& loaded_bytes_;
  std::map<AdapterSlot, DeviceAdapter> adapters_;

  AdapterRows rows_;
  std::array<PinnedBuffer, StepQueue::kMaxStepsInFlight> host_tiles_;
  int64_t num_steps_ = 0;
  std::byte* device_tiles_ = nullptr;
  Bf16* products_ = nullptr;
  float* gated_biases_ = nullptr;  // [max_num_tokens][max_outputs]
};

}  // namespace caravan::cuda
