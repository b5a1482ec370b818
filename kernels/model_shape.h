#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <optional>
#include <vector>

#include "base/dtype.h"
#include "kernels/rope.h"

namespace caravan {

inline constexpr int kHeadSizeMultiple = 16;
inline constexpr int kMaxHeadSize = 256;

// The bytes of one token's key and value in one head. In int8, the key and the value each have
// a float scale: the absolute maximum divided by 127.
constexpr int GetKvHeadBytes(DType dtype, int head_size) {
  return 2 * (dtype == DType::kInt8 ? head_size + sizeof(float) : head_size * sizeof(Bf16));
}

// The largest batch that an executor must run.
struct BatchLimits {
  int max_num_tokens;
  int max_num_sequences;
  int max_num_samples;
  int max_seq_len;
};

struct KvCacheConfig {
  int tokens_per_block;        // A multiple of 16.
  DType dtype = DType::kBf16;  // Or kInt8.
  // In every layer, a token attends to at most this many positions, including its own. The entries
  // of a block table that lie wholly before the window of the sequence's first token may be
  // kNoBlock.
  int window_size = std::numeric_limits<int>::max();
  // Blocks in host memory, whose ids follow the device's. They appear only in Batch::copies.
  int num_host_blocks = 0;
};

// The properties of attention that may differ between layers.
struct LayerAttention {
  bool operator==(const LayerAttention&) const = default;

  int window_size = std::numeric_limits<int>::max();
  bool has_rope = true;
};

// The matrices that adapters can update. By default there are none, and nothing is allocated.
struct AdapterShape {
  int num_matrices = 0;
  int max_inputs = 0;
  int max_outputs = 0;  // Except for the LM head.
};

// The sizes of one shard of a model, from which a device creates its KV pool and its executor.
struct ModelShape {
  int group_size() const { return num_heads / num_kv_heads; }
  int num_layers() const { return static_cast<int>(layers.size()); }
  int GetWindowSize(int layer) const { return std::min(layers[layer].window_size, kv.window_size); }
  int CountRopePairs(int layer) const { return layers[layer].has_rope ? rope.num_pairs() : 0; }

  // The factor from a query's dot product with a key to the exponent of a base-2 softmax.
  float GetLog2ScoreScale() const {
    constexpr float kLog2E = std::numbers::log2e_v<float>;
    return attention_scale ? kLog2E * *attention_scale
                           : kLog2E / std::sqrt(static_cast<float>(head_size));
  }

  std::vector<LayerAttention> layers;
  int num_heads;
  int num_kv_heads;
  int head_size;   // A multiple of kHeadSizeMultiple, up to kMaxHeadSize.
  int vocab_size;  // Of the whole model.
  RopeConfig rope;
  std::optional<float> attention_scale;  // 1 / sqrt(head_size) by default.
  KvCacheConfig kv;
  BatchLimits limits;
  AdapterShape adapters;
};

}  // namespace caravan
