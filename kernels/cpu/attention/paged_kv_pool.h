#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ids.h"
#include "base/thread_pool.h"
#include "kernels/batch.h"
#include "kernels/cpu/attention/kv_layout.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/runtime/arena.h"
#include "kernels/model_shape.h"
#include "kernels/step_executor.h"

namespace caravan::cpu {

// One model's KV blocks, for all layers. The arena owns the memory.
class PagedKvPool final : public KvPool {
 public:
  // The size of one block over all layers.
  static int64_t GetBlockBytes(const Kernels& kernels, const ModelShape& shape);

  // Adds the bytes of the host tier to `uncommitted_bytes`, and AllocateDeviceTier adds the
  // bytes of the device tier.
  PagedKvPool(const Kernels& kernels, const ModelShape& shape, Arena& arena,
              int64_t& uncommitted_bytes);

  // The host tier's blocks follow the `num_blocks` blocks of the device tier.
  absl::Status AllocateDeviceTier(int num_blocks) override;

  // The bytes are those of each layer in turn.
  absl::Status ReadBlock(BlockId block, char* bytes) override;
  absl::Status WriteBlock(BlockId block, const char* bytes) override;

  const KvLayer& layer(int layer_index) const { return layers_[layer_index]; }

  // Executes `copies` in order.
  void CopyBlocks(ThreadPool& thread_pool, std::span<const BlockCopy> copies) const;

 private:
  Arena& arena_;
  int64_t& uncommitted_bytes_;
  const int64_t block_bytes_;
  const int num_host_blocks_;
  std::vector<KvLayer> layers_;
};

}  // namespace caravan::cpu
