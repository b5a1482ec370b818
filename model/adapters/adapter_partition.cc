#include "model/adapters/adapter_partition.h"

#include <algorithm>
#include <span>

#include "model/partition.h"

namespace caravan {
namespace {

MatrixUpdates SliceUpdatesByOutputs(const AdapterCheckpoint& adapter,
                                    std::span<const ShardedModule> modules) {
  MatrixUpdates matrix;
  for (int first_output = 0; const ShardedModule& module : modules) {
    const auto [offset, length] = module.range;
    if (const LowRankUpdate* update = adapter.FindUpdate(module.name)) {
      matrix.updates.push_back(
          {first_output, update->a, update->b.SliceRows(offset, length), update->scale});
    }
    first_output += length;
  }
  return matrix;
}

MatrixUpdates SliceUpdateByInputs(const AdapterCheckpoint& adapter, const ShardedModule& module) {
  const LowRankUpdate* update = adapter.FindUpdate(module.name);
  if (update == nullptr) return {};
  return {.updates = {{.a = update->a.SliceColumns(module.range.offset, module.range.length),
                       .b = update->b,
                       .scale = update->scale}}};
}

}  // namespace

AdapterShape MakeAdapterShape(const ModelConfig& config, Shard shard) {
  const ModelPartition partition(config, shard);
  const int query_size = partition.heads.length * config.head_size;
  const int qkv_size = query_size + 2 * partition.kv_heads.length * config.head_size;
  return {
      .num_matrices = GetLmHeadIndex(config) + 1,
      .max_inputs = std::max({config.hidden_size, query_size, partition.intermediate.length}),
      .max_outputs = std::max({config.hidden_size, qkv_size, 2 * partition.intermediate.length})};
}

std::vector<MatrixUpdates> PartitionAdapter(const AdapterCheckpoint& adapter,
                                            const ModelConfig& config, Shard shard) {
  const ModelPartition partition(config, shard);
  std::vector<MatrixUpdates> matrices(GetLmHeadIndex(config) + 1);
  for (int layer_index = 0; layer_index < config.num_layers; ++layer_index) {
    const LayerProjections projections(config, partition, layer_index);
    const auto get_matrix = [&](LayerMatrix matrix) -> MatrixUpdates& {
      return matrices[GetMatrixIndex(layer_index, matrix)];
    };
    get_matrix(LayerMatrix::kQkv) = SliceUpdatesByOutputs(adapter, projections.qkv);
    get_matrix(LayerMatrix::kAttentionOutput) =
        SliceUpdateByInputs(adapter, projections.attention_output);
    get_matrix(LayerMatrix::kGateUp) = SliceUpdatesByOutputs(adapter, projections.gate_up);
    get_matrix(LayerMatrix::kGateUp).is_gated = true;
    get_matrix(LayerMatrix::kDown) = SliceUpdateByInputs(adapter, projections.down);
  }
  const ShardedModule lm_head = {"lm_head", config.vocab_size, partition.vocab};
  matrices.back() = SliceUpdatesByOutputs(adapter, {&lm_head, 1});
  return matrices;
}

int64_t CountAdapterBytes(const AdapterCheckpoint& adapter, const ModelConfig& config,
                          int num_shards) {
  // Both a GPU and a CPU with huge pages allocate in these units.
  constexpr int64_t kPageBytes = 2 << 20;
  constexpr int64_t kDescriptorBytesPerMatrix = 128;
  int64_t max_shard_bytes = 0;
  for (int shard_index = 0; shard_index < num_shards; ++shard_index) {
    int64_t num_bytes = 0;
    for (const MatrixUpdates& matrix :
         PartitionAdapter(adapter, config, {shard_index, num_shards})) {
      num_bytes += kDescriptorBytesPerMatrix;
      for (const LowRankUpdate& update : matrix.updates) num_bytes += update.CountDeviceBytes();
    }
    max_shard_bytes = std::max(max_shard_bytes, num_bytes);
  }
  return (max_shard_bytes + kPageBytes - 1) / kPageBytes * kPageBytes * num_shards;
}

}  // namespace caravan
