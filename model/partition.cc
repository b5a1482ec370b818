#include "model/partition.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "base/numbers.h"

namespace caravan {
namespace {

// Redirects `modules` to their parts of the module `fused_name`, which is their concatenation.
void MapToFusedModule(const std::string& fused_name, std::span<ShardedModule> modules) {
  int fused_size = 0;
  for (ShardedModule& module : modules) {
    module.range.offset += fused_size;
    fused_size += module.dimension_size;
  }
  for (ShardedModule& module : modules) module = {fused_name, fused_size, module.range};
}

// Starts at a group of the down projection, unless there are fewer groups than shards.
Range GetIntermediateRange(const ModelConfig& config, Shard shard) {
  int group_size = 0;
  for (const auto& [name, scheme] : config.quantization.schemes) {
    if (name.ends_with(".down_proj")) group_size = std::max(group_size, scheme.group_size);
  }
  const int num_groups = group_size == 0 ? 0 : CeilDiv(config.intermediate_size, group_size);
  if (num_groups < shard.num_shards) return shard.GetColumnRange(config.intermediate_size);
  const auto get_boundary = [&](int index) {
    return std::min(config.intermediate_size, num_groups * index / shard.num_shards * group_size);
  };
  const int offset = get_boundary(shard.shard_index);
  return {offset, get_boundary(shard.shard_index + 1) - offset};
}

}  // namespace

ModelPartition::ModelPartition(const ModelConfig& config, Shard shard)
    : heads(shard.GetHeadRange(config.num_heads)),
      kv_heads(shard.GetHeadRange(config.num_kv_heads)),
      intermediate(GetIntermediateRange(config, shard)),
      vocab(shard.GetColumnRange(config.vocab_size)) {}

bool ModelPartition::IsValidShardCount(const ModelConfig& config, int num_shards) {
  return config.num_heads % num_shards == 0 &&
         (config.num_kv_heads % num_shards == 0 || num_shards % config.num_kv_heads == 0) &&
         (num_shards == 1 ||
          std::min(config.intermediate_size, config.vocab_size) >= 8 * num_shards);
}

LayerProjections::LayerProjections(const ModelConfig& config, const ModelPartition& partition,
                                   int layer_index) {
  const std::string attention_prefix = absl::StrCat("model.layers.", layer_index, ".self_attn.");
  const std::string mlp_prefix = absl::StrCat("model.layers.", layer_index, ".mlp.");
  const auto shard_heads = [&](const char* name, int num_heads, Range heads) {
    return ShardedModule{attention_prefix + name,
                         num_heads * config.head_size,
                         {heads.offset * config.head_size, heads.length * config.head_size}};
  };
  const auto shard_columns = [&](const char* name) {
    return ShardedModule{mlp_prefix + name, config.intermediate_size, partition.intermediate};
  };
  qkv = {shard_heads("q_proj", config.num_heads, partition.heads),
         shard_heads("k_proj", config.num_kv_heads, partition.kv_heads),
         shard_heads("v_proj", config.num_kv_heads, partition.kv_heads)};
  attention_output = shard_heads("o_proj", config.num_heads, partition.heads);
  gate_up = {shard_columns("gate_proj"), shard_columns("up_proj")};
  down = shard_columns("down_proj");
  if (config.has_fused_projections) {
    MapToFusedModule(attention_prefix + "qkv_proj", qkv);
    MapToFusedModule(mlp_prefix + "gate_up_proj", gate_up);
  }
}

}  // namespace caravan
