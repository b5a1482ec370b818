#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/ids.h"

namespace caravan::cuda {

// One layer's view of the pool, which is [block][layer][kv head][keys, values][token][head_size].
// In int8, a head's values are followed by its scales: [keys, values][token]. A block is
// contiguous, so one copy moves it.
//
// Every stored value is finite. A non-finite value is stored as 0 and its key as NaN: a mask can
// exclude a key from a query, but tensor cores would multiply a masked NaN value by 0 and get NaN.
struct KvLayer {
  enum Part { kKey, kValue, kScales };

  struct Slot {
    BlockId block;
    int offset;
  };

  // `Element` is Bf16 or int8_t.
  template <typename Element>
  __device__ Element* GetAddress(Part part, Slot slot, int kv_head) const {
    auto* const head = reinterpret_cast<Element*>(pool + layer_offset_bytes +
                                                  slot.block * block_bytes + kv_head * head_bytes);
    return head + (part * tokens_per_block + slot.offset) * head_size;
  }

  __device__ float* GetScale(Part part, Slot slot, int kv_head) const {
    return reinterpret_cast<float*>(GetAddress<int8_t>(kScales, {slot.block, 0}, kv_head)) +
           part * tokens_per_block + slot.offset;
  }

  // A kernel reads `pool` from StepHeader, since graphs are captured before the pool is allocated.
  std::byte* pool;
  size_t layer_offset_bytes;  // In a block.
  size_t block_bytes;
  int head_bytes;  // In a block.
  int num_kv_heads;
  int head_size;
  int tokens_per_block;
  bool is_int8;
};

}  // namespace caravan::cuda
