#pragma once

#include <cuda_runtime.h>

#include "kernels/adapters.h"
#include "kernels/tensor.h"

// The kernels of LoRA. They find each row's weights through the step's tiles in device memory, so
// a captured graph serves any adapters, including those that are loaded later.

namespace caravan::cuda {

inline constexpr int kAdapterTileRows = 16;
inline constexpr int kNoRow = -1;
// The columns of a row's products with the `a` of all updates of a matrix.
inline constexpr int kAdapterProductColumns = kMaxUpdatesPerMatrix * kMaxAdapterRank;

struct DeviceUpdate {
  const Bf16* b;  // [num_outputs][rank]
  int first_output;
  int num_outputs;  // 0 if the matrix has fewer updates.
  int first_rank;   // In DeviceMatrixUpdates::a.
  int rank;         // Padded.
  float scale;
};

struct DeviceMatrixUpdates {
  const Bf16* a;  // [total_rank][inputs] Those of all updates, concatenated.
  int total_rank;
  DeviceUpdate updates[kMaxUpdatesPerMatrix];
};

// Rows that have the same adapter.
struct AdapterTile {
  const DeviceMatrixUpdates* matrices;  // Null for the base model.
  int rows[kAdapterTileRows];           // Padded with kNoRow.
};

struct AdapterTileRange {
  int first_tile;
  int end_tile;
};

struct AdapterArgs {
  const AdapterTileRange* tile_range;
  const AdapterTile* tiles;
  AdapterSite site;
  Tensor<Bf16> input;
  Bf16* products;  // [input.num_rows][kAdapterProductColumns]
  Fp32Tensor output;
  // If set, every row of `output` becomes its delta plus `bias`, which may be null. Otherwise the
  // deltas are added to `output`.
  bool is_gated;
  GatedBias bias;
};

// Launches the shrink kernel, which writes `products`, and then the expand kernel.
cudaError_t ApplyAdapters(cudaStream_t stream, const AdapterArgs& args);

}  // namespace caravan::cuda
