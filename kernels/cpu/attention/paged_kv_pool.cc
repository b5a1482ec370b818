#include "kernels/cpu/attention/paged_kv_pool.h"

#include <algorithm>
#include <cstring>

#include "base/status.h"

namespace caravan::cpu {
namespace {

// Returns a KvLayer whose `data` is null.
KvLayer MakeKvLayout(const Kernels& kernels, const ModelShape& shape) {
  const DType dtype = kernels.SelectStorageDType(shape.kv.dtype);
  // GetKvHeadBytes includes the scales of int8. int16 is as large as bf16, plus a key and a value
  // scale.
  const size_t token_bytes = GetKvHeadBytes(shape.kv.dtype, shape.head_size) +
                             (dtype == DType::kInt16 ? 2 * sizeof(float) : 0);
  return {.dtype = dtype,
          .num_kv_heads = shape.num_kv_heads,
          .head_size = shape.head_size,
          .tiles_per_block = shape.kv.tokens_per_block / kKvTileTokens,
          .tile_size = kKvTileTokens * token_bytes / sizeof(Bf16Pair)};
}

}  // namespace

int64_t PagedKvPool::GetBlockBytes(const Kernels& kernels, const ModelShape& shape) {
  return shape.num_layers() * MakeKvLayout(kernels, shape).block_size() * sizeof(Bf16Pair);
}

PagedKvPool::PagedKvPool(const Kernels& kernels, const ModelShape& shape, Arena& arena,
                         int64_t& uncommitted_bytes)
    : arena_(arena),
      uncommitted_bytes_(uncommitted_bytes),
      block_bytes_(GetBlockBytes(kernels, shape)),
      num_host_blocks_(shape.kv.num_host_blocks),
      layers_(shape.num_layers(), MakeKvLayout(kernels, shape)) {
  uncommitted_bytes_ += num_host_blocks_ * block_bytes_;
}

absl::Status PagedKvPool::AllocateDeviceTier(int num_blocks) {
  constexpr size_t kPairsPerHugePage = (2 << 20) / sizeof(Bf16Pair);
  const size_t pages_per_layer =
      (num_blocks + num_host_blocks_) * layers_.front().block_size() / kPairsPerHugePage + 1;
  // Each layer starts at a different offset within a huge page. Otherwise all layers would fault in
  // a new huge page in the same step, which would stall that step.
  const size_t layer_stride =
      pages_per_layer * kPairsPerHugePage + kPairsPerHugePage / layers_.size() / 1024 * 1024;
  ASSIGN_OR_RETURN(Bf16Pair* const data, arena_.Allocate<Bf16Pair>(layer_stride * layers_.size()));
  for (size_t i = 0; i < layers_.size(); ++i) layers_[i].data = data + i * layer_stride;
  uncommitted_bytes_ += num_blocks * block_bytes_;
  return absl::OkStatus();
}

absl::Status PagedKvPool::ReadBlock(BlockId block, char* bytes) {
  const size_t layer_bytes = block_bytes_ / layers_.size();
  for (const KvLayer& layer : layers_) {
    std::memcpy(bytes, layer.data + block * layer.block_size(), layer_bytes);
    bytes += layer_bytes;
  }
  return absl::OkStatus();
}

absl::Status PagedKvPool::WriteBlock(BlockId block, const char* bytes) {
  const size_t layer_bytes = block_bytes_ / layers_.size();
  for (const KvLayer& layer : layers_) {
    std::memcpy(layer.data + block * layer.block_size(), bytes, layer_bytes);
    bytes += layer_bytes;
  }
  return absl::OkStatus();
}

void PagedKvPool::CopyBlocks(ThreadPool& thread_pool, std::span<const BlockCopy> copies) const {
  if (copies.empty()) return;
  thread_pool.ParallelFor(std::ssize(layers_), [&](int layer_index, int) {
    Bf16Pair* const data = layers_[layer_index].data;
    const size_t block_size = layers_[layer_index].block_size();
    for (const BlockCopy& copy : copies) {
      std::copy_n(data + copy.source * block_size, block_size,
                  data + copy.destination * block_size);
    }
  });
}

}  // namespace caravan::cpu
