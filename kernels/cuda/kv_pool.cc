#include "kernels/cuda/kv_pool.h"

#include <algorithm>
#include <cstring>

namespace caravan::cuda {
namespace {

// Limits on each CopyChannel's staging ring. When the ring is full, a copy waits for an earlier
// copy.
constexpr int64_t kMaxStagingBytes = 256 << 20;
constexpr int64_t kMaxStagingBlocks = 256;

absl::Status EnqueueEventWait(cudaStream_t stream, const Event& event) {
  return CheckCuda(cudaStreamWaitEvent(stream, event.get(), 0), "ordering block copies");
}

absl::Status RecordEvent(cudaStream_t stream, const Event& event) {
  return CheckCuda(cudaEventRecord(event.get(), stream), "ordering block copies");
}

}  // namespace

KvLayer MakeKvLayer(const ModelShape& shape, int layer) {
  const int head_bytes =
      shape.kv.tokens_per_block * GetKvHeadBytes(shape.kv.dtype, shape.head_size);
  const size_t layer_bytes = static_cast<size_t>(head_bytes) * shape.num_kv_heads;
  return {.layer_offset_bytes = layer * layer_bytes,
          .block_bytes = shape.num_layers() * layer_bytes,
          .head_bytes = head_bytes,
          .num_kv_heads = shape.num_kv_heads,
          .head_size = shape.head_size,
          .tokens_per_block = shape.kv.tokens_per_block,
          .is_int8 = shape.kv.dtype == DType::kInt8};
}

// Copies in flight still use the host blocks and the channels' events.
CudaKvPool::~CudaKvPool() {
  for (const CopyChannel* channel : {&offload_channel_, &onboard_channel_}) {
    if (channel->stream != nullptr) static_cast<void>(cudaStreamSynchronize(channel->stream.get()));
  }
  static_cast<void>(cudaStreamSynchronize(compute_stream_));
}

absl::Status CudaKvPool::AllocateHostTier(int num_host_blocks) {
  if (num_host_blocks == 0) return absl::OkStatus();
  RETURN_IF_ERROR(host_blocks_.Reserve(num_host_blocks * block_bytes_));
  offload_indices_.resize(num_host_blocks);
  const int num_staging_blocks = std::clamp<int64_t>(
      kMaxStagingBytes / block_bytes_, 1, std::min<int64_t>(kMaxStagingBlocks, num_host_blocks));
  RETURN_IF_ERROR(InitializeChannel(num_staging_blocks, offload_channel_));
  return InitializeChannel(num_staging_blocks, onboard_channel_);
}

absl::Status CudaKvPool::InitializeChannel(int num_staging_blocks, CopyChannel& channel) {
  ASSIGN_OR_RETURN(channel.stream, CreateStream());
  ASSIGN_OR_RETURN(std::byte* const memory,
                   arena_.Allocate<std::byte>(num_staging_blocks * block_bytes_));
  for (int i = 0; i < num_staging_blocks; ++i) {
    StagingBlock& staging_block = channel.staging_ring.emplace_back();
    staging_block.data = memory + i * block_bytes_;
    ASSIGN_OR_RETURN(staging_block.filled_event, CreateEvent());
    ASSIGN_OR_RETURN(staging_block.drained_event, CreateEvent());
  }
  return absl::OkStatus();
}

absl::Status CudaKvPool::AllocateDeviceTier(int num_blocks) {
  ASSIGN_OR_RETURN(device_blocks_, arena_.Allocate<std::byte>(num_blocks * block_bytes_));
  num_device_blocks_ = num_blocks;
  return CheckCuda(cudaGetDevice(&device_index_), "identifying the GPU");
}

absl::Status CudaKvPool::ReadBlock(BlockId block, char* bytes) {
  const std::scoped_lock lock(external_mutex_);
  RETURN_IF_ERROR(PrepareExternalCopy());
  const std::byte* source = GetBlockAddress(block);
  if (block >= num_device_blocks_) {
    // An offload may outlast its step.
    RETURN_IF_ERROR(
        CheckCuda(cudaStreamSynchronize(offload_channel_.stream.get()), "offloading blocks"));
  } else {
    RETURN_IF_ERROR(
        RunExternalCopy(source, cudaMemcpyDeviceToHost, external_buffer_.data<std::byte>()));
    source = external_buffer_.data<std::byte>();
  }
  std::memcpy(bytes, source, block_bytes_);
  return absl::OkStatus();
}

absl::Status CudaKvPool::WriteBlock(BlockId block, const char* bytes) {
  const std::scoped_lock lock(external_mutex_);
  RETURN_IF_ERROR(PrepareExternalCopy());
  std::memcpy(external_buffer_.data<std::byte>(), bytes, block_bytes_);
  return RunExternalCopy(external_buffer_.data<std::byte>(), cudaMemcpyHostToDevice,
                         GetBlockAddress(block));
}

// The calling thread may last have used another shard's GPU.
absl::Status CudaKvPool::PrepareExternalCopy() {
  RETURN_IF_ERROR(CheckCuda(cudaSetDevice(device_index_), "selecting the GPU"));
  if (external_stream_ == nullptr) {
    ASSIGN_OR_RETURN(external_stream_, CreateStream());
  }
  return external_buffer_.Reserve(block_bytes_);
}

absl::Status CudaKvPool::RunExternalCopy(const std::byte* source, cudaMemcpyKind kind,
                                         std::byte* destination) {
  RETURN_IF_ERROR(CopyBlock(source, {external_stream_.get(), kind}, destination));
  return CheckCuda(cudaStreamSynchronize(external_stream_.get()), "copying a block");
}

absl::Status CudaKvPool::CopyBlocks(std::span<const BlockCopy> copies) {
  offload_counts_ = {offload_counts_[1], offload_channel_.num_transfers};
  for (const BlockCopy copy : copies) {
    if (copy.destination >= num_device_blocks_) {
      RETURN_IF_ERROR(OffloadBlock(copy));
    } else if (copy.source >= num_device_blocks_) {
      RETURN_IF_ERROR(OnboardBlock(copy));
    } else {
      RETURN_IF_ERROR(CopyBlock(GetBlockAddress(copy.source),
                                {compute_stream_, cudaMemcpyDeviceToDevice},
                                GetBlockAddress(copy.destination)));
    }
  }
  return absl::OkStatus();
}

// Earlier reads of `copy.destination` precede this write, since compute_stream_ waited for them.
absl::Status CudaKvPool::OffloadBlock(BlockCopy copy) {
  offload_indices_[copy.destination - num_device_blocks_] = offload_channel_.num_transfers;
  return CopyViaStaging(copy, {compute_stream_, cudaMemcpyDeviceToDevice},
                        {offload_channel_.stream.get(), cudaMemcpyDeviceToHost}, offload_channel_);
}

absl::Status CudaKvPool::OnboardBlock(BlockCopy copy) {
  // The offload is known to be complete only if a finished step has reused its staging block.
  const int64_t transfer_index = offload_indices_[copy.source - num_device_blocks_];
  if (transfer_index + std::ssize(offload_channel_.staging_ring) >= offload_counts_[0]) {
    RETURN_IF_ERROR(EnqueueEventWait(
        onboard_channel_.stream.get(),
        offload_channel_.staging_ring[transfer_index % offload_channel_.staging_ring.size()]
            .drained_event));
  }
  return CopyViaStaging(copy, {onboard_channel_.stream.get(), cudaMemcpyHostToDevice},
                        {compute_stream_, cudaMemcpyDeviceToDevice}, onboard_channel_);
}

// Waiting for an event that was never recorded does nothing.
absl::Status CudaKvPool::CopyViaStaging(BlockCopy copy, CopyStage fill_stage, CopyStage drain_stage,
                                        CopyChannel& channel) const {
  const StagingBlock& staging_block =
      channel.staging_ring[channel.num_transfers++ % channel.staging_ring.size()];
  RETURN_IF_ERROR(EnqueueEventWait(fill_stage.stream, staging_block.drained_event));
  RETURN_IF_ERROR(CopyBlock(GetBlockAddress(copy.source), fill_stage, staging_block.data));
  RETURN_IF_ERROR(RecordEvent(fill_stage.stream, staging_block.filled_event));
  RETURN_IF_ERROR(EnqueueEventWait(drain_stage.stream, staging_block.filled_event));
  RETURN_IF_ERROR(CopyBlock(staging_block.data, drain_stage, GetBlockAddress(copy.destination)));
  return RecordEvent(drain_stage.stream, staging_block.drained_event);
}

absl::Status CudaKvPool::CopyBlock(const std::byte* source, CopyStage stage,
                                   std::byte* destination) const {
  return CheckCuda(cudaMemcpyAsync(destination, source, block_bytes_, stage.kind, stage.stream),
                   "copying a block");
}

std::byte* CudaKvPool::GetBlockAddress(BlockId block) const {
  return block < num_device_blocks_
             ? device_blocks_ + block * block_bytes_
             : host_blocks_.data<std::byte>() + (block - num_device_blocks_) * block_bytes_;
}

}  // namespace caravan::cuda
