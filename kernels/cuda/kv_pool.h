#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "kernels/cuda/attention/kv_layout.h"
#include "kernels/cuda/runtime/resources.h"
#include "kernels/model_shape.h"
#include "kernels/step_executor.h"

namespace caravan::cuda {

// The layout of layer `layer`, without a pool.
KvLayer MakeKvLayer(const ModelShape& shape, int layer);

// Copies to and from the host tier overlap compute. They run on dedicated streams and pass
// through staging blocks on the device, so the compute stream only copies within the device. An
// offloaded block is transferred during the step that reuses its memory, and an onboarded block
// during the step before the one that needs it.
class CudaKvPool final : public KvPool {
 public:
  CudaKvPool(cudaStream_t compute_stream, DeviceArena& arena, size_t block_bytes)
      : compute_stream_(compute_stream), arena_(arena), block_bytes_(block_bytes) {}
  ~CudaKvPool() override;

  absl::Status AllocateHostTier(int num_host_blocks);
  absl::Status AllocateDeviceTier(int num_blocks) override;

  absl::Status ReadBlock(BlockId block, char* bytes) override;
  absl::Status WriteBlock(BlockId block, const char* bytes) override;

  std::byte* data() const { return device_blocks_; }

  // Has the effect of copying in order on the compute stream. Must be called once for each step
  // n, after step n - 2 has finished. A call outside a step counts as a step.
  absl::Status CopyBlocks(std::span<const BlockCopy> copies);

 private:
  struct StagingBlock {
    std::byte* data;
    Event filled_event;
    Event drained_event;
  };

  // The copies of one direction. Transfer n uses staging_ring[n % staging_ring.size()].
  struct CopyChannel {
    Stream stream;
    std::vector<StagingBlock> staging_ring;
    int64_t num_transfers = 0;
  };

  struct CopyStage {
    cudaStream_t stream;
    cudaMemcpyKind kind;
  };

  absl::Status InitializeChannel(int num_staging_blocks, CopyChannel& channel);
  absl::Status OffloadBlock(BlockCopy copy);
  absl::Status OnboardBlock(BlockCopy copy);
  absl::Status CopyViaStaging(BlockCopy copy, CopyStage fill_stage, CopyStage drain_stage,
                              CopyChannel& channel) const;
  absl::Status CopyBlock(const std::byte* source, CopyStage stage, std::byte* destination) const;
  std::byte* GetBlockAddress(BlockId block) const;
  // Both require external_mutex_.
  absl::Status PrepareExternalCopy();
  absl::Status RunExternalCopy(const std::byte* source, cudaMemcpyKind kind,
                               std::byte* destination);

  cudaStream_t compute_stream_;
  DeviceArena& arena_;
  const size_t block_bytes_;
  std::byte* device_blocks_ = nullptr;  // See KvLayer.
  int num_device_blocks_ = 0;
  PinnedBuffer host_blocks_;

  CopyChannel offload_channel_;
  CopyChannel onboard_channel_;
  std::vector<int64_t> offload_indices_;  // For each host block, the transfer that last wrote it.
  // offload_channel_.num_transfers before the previous step, and before the current step.
  std::array<int64_t, 2> offload_counts_ = {};

  // For ReadBlock and WriteBlock, whose first call creates the stream and the buffer.
  int device_index_ = 0;
  std::mutex external_mutex_;
  Stream external_stream_;
  PinnedBuffer external_buffer_;
};

}  // namespace caravan::cuda
