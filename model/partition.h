#pragma once

// Which part of each of a checkpoint's tensors belongs to a shard.

#include <array>
#include <string>

#include "kernels/shard.h"
#include "model/checkpoint/config.h"

namespace caravan {

// One shard's ranges of the heads, the MLP's intermediate columns and the vocabulary.
struct ModelPartition {
  static bool IsValidShardCount(const ModelConfig& config, int num_shards);

  ModelPartition(const ModelConfig& config, Shard shard);

  Range heads;
  Range kv_heads;
  Range intermediate;
  Range vocab;
};

// A module's name, the size of its sharded dimension, and one shard's range of that dimension.
struct ShardedModule {
  std::string name;
  int dimension_size;
  Range range;
};

// The modules that form each matrix of a layer. If the checkpoint fuses the projections of a
// matrix, they are ranges of one module.
struct LayerProjections {
  LayerProjections(const ModelConfig& config, const ModelPartition& partition, int layer_index);

  std::array<ShardedModule, 3> qkv;      // Sharded by outputs.
  ShardedModule attention_output;        // Sharded by inputs.
  std::array<ShardedModule, 2> gate_up;  // Sharded by outputs.
  ShardedModule down;                    // Sharded by inputs.
};

}  // namespace caravan
