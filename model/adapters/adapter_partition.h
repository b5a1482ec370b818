#pragma once

// Maps an adapter's modules to the matrices of one shard of a LlamaDecoder.

#include <cstdint>
#include <vector>

#include "kernels/shard.h"
#include "model/adapters/adapter_checkpoint.h"

namespace caravan {

enum class LayerMatrix { kQkv, kAttentionOutput, kGateUp, kDown };
inline constexpr int kNumLayerMatrices = 4;

// Each returns an AdapterSite::matrix_index.
constexpr int GetMatrixIndex(int layer_index, LayerMatrix matrix) {
  return layer_index * kNumLayerMatrices + static_cast<int>(matrix);
}
inline int GetLmHeadIndex(const ModelConfig& config) {
  return config.num_layers * kNumLayerMatrices;
}

AdapterShape MakeAdapterShape(const ModelConfig& config, Shard shard);

// A matrix that is sharded by its outputs gets a range of the rows of `b`, and one that is sharded
// by its inputs a range of the columns of `a`, so adapters need no collective of their own. The
// result points into `adapter`.
std::vector<MatrixUpdates> PartitionAdapter(const AdapterCheckpoint& adapter,
                                            const ModelConfig& config, Shard shard);

// An upper bound on the device memory of all shards.
int64_t CountAdapterBytes(const AdapterCheckpoint& adapter, const ModelConfig& config,
                          int num_shards);

}  // namespace caravan
