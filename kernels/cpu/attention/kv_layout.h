#pragma once

// A layer's KV cache is [block][KV head][tile of 16 tokens][keys, values]. A tile's keys are one
// micro-panel with a column for each token and K = head_size. Its values are head_size / 16
// micro-panels with K = 16.
//
// Stored values are always finite, so an attention weight of zero removes a masked slot.

#include <cstddef>
#include <cstdint>

#include "base/ids.h"
#include "kernels/cpu/gemm/layout.h"

namespace caravan::cpu {

inline constexpr int kKvTileTokens = kMicroPanelColumns;

// The offset, in pairs from the start of a tile's values, of one element of a token's value.
constexpr size_t GetValueOffset(int token_in_tile, int element_index) {
  return element_index / kMicroPanelColumns * GetMicroPanelSize(kKvTileTokens) +
         GetMicroPanelSize(token_in_tile) + element_index % kMicroPanelColumns;
}

// A view of an int16 or int8 tile, in which each token's scales follow the keys and values.
template <typename Pair>
struct QuantizedKvTile {
  QuantizedKvTile(Bf16Pair* tile, int head_size)
      : keys(reinterpret_cast<Pair*>(tile)),
        values(keys + GetMicroPanelSize(head_size)),
        key_scales(reinterpret_cast<float*>(values + GetMicroPanelSize(head_size))),
        value_scales(key_scales + kKvTileTokens) {}

  Pair* keys;
  Pair* values;
  float* key_scales;
  float* value_scales;
};

// Maps `logical_tile`, which counts from the start of a sequence, to its index within a layer.
inline int64_t GetPhysicalTileIndex(const BlockId* block_table, int logical_tile, int kv_head,
                                    int num_kv_heads, int tiles_per_block) {
  const int64_t block = block_table[logical_tile / tiles_per_block];
  return (block * num_kv_heads + kv_head) * tiles_per_block + logical_tile % tiles_per_block;
}

// A view of one layer's KV cache. Sizes are in units of Bf16Pair (4 bytes) for every storage type.
struct KvLayer {
  Bf16Pair* GetTile(int64_t physical_tile) const { return data + physical_tile * tile_size; }
  size_t block_size() const { return tile_size * tiles_per_block * num_kv_heads; }

  Bf16Pair* data;
  DType dtype;
  int num_kv_heads;
  int head_size;
  int tiles_per_block;
  size_t tile_size;  // Keys, values and any scales.
};

}  // namespace caravan::cpu
