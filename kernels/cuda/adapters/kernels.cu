// A thread block multiplies the 16 rows of a tile, which it gathers by their indices. The order of
// a row's sums depends only on the matrix, so its result is independent of the batch.
//
// As in the skinny GEMM, a lane loads consecutive elements of both operands, regardless of the K
// indices that an MMA fragment would assign to it.

#include <algorithm>

#include "kernels/cuda/adapters/kernels.h"
#include "kernels/cuda/vectors.cuh"

namespace caravan::cuda {
namespace {

constexpr int kShrinkWarps = 16;
constexpr int kShrinkThreads = kShrinkWarps * kWarpSize;
constexpr int kShrinkRankBlocks = 4;
// Padded to avoid bank conflicts.
using ShrinkPartialSums = float[kShrinkWarps][kAdapterTileRows][kAdapterRankMultiple + 4];

constexpr int kExpandWarps = 8;
constexpr int kOutputsPerMma = 8;
constexpr int kMmasPerWarp = 2;
constexpr int kExpandBlockOutputs = kExpandWarps * kMmasPerWarp * kOutputsPerMma;

// Returns kNoRow for padding, and for a sample that belongs to another call's rows.
__device__ __forceinline__ int GetInputRow(const AdapterArgs& args, const AdapterTile& tile,
                                           int index) {
  const int row = tile.rows[index] - args.site.first_row;
  return row >= 0 && row < args.input.num_rows ? row : kNoRow;
}

// `source` is aligned to the size of Vector.
template <typename Vector>
__device__ __forceinline__ Vector LoadRowOrZeros(const Bf16* source, int row, int stride) {
  if (row == kNoRow) return {};
  return *reinterpret_cast<const Vector*>(source + static_cast<size_t>(row) * stride);
}

// The warps split K, and each stores its sums of 16 ranks from `a` on.
__device__ __forceinline__ void ComputeShrinkPartialSums(const AdapterArgs& args,
                                                         const AdapterTile& tile, const Bf16* a) {
  const int num_inputs = args.input.num_columns;
  const int index = GetLaneId() / 4;
  const int rows[] = {GetInputRow(args, tile, index), GetInputRow(args, tile, index + 8)};
  float sums[2][4] = {};
#pragma unroll 4
  for (int first_k = 32 * GetWarpId(); first_k < num_inputs; first_k += 32 * kShrinkWarps) {
    const int k = first_k + GetLaneId() % 4 * 8;
    uint4 inputs[2] = {};
    uint4 weights[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (k >= num_inputs) continue;
      inputs[i] = LoadRowOrZeros<uint4>(args.input.data + k, rows[i], args.input.stride);
      weights[i] = LoadStreaming(a + static_cast<size_t>(index + 8 * i) * num_inputs + k);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      MmaM16N8K16({inputs[0].x, inputs[1].x, inputs[0].y, inputs[1].y}, weights[i].x, weights[i].y,
                  sums[i]);
      MmaM16N8K16({inputs[0].z, inputs[1].z, inputs[0].w, inputs[1].w}, weights[i].z, weights[i].w,
                  sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    GetSharedMemoryAs<ShrinkPartialSums>()[GetWarpId()][index + i / 2 % 2 * 8]
                                          [i / 4 * 8 + GetLaneId() % 4 * 2 + i % 2] =
                                              sums[i / 4][i % 4];
  }
}

__device__ __forceinline__ void StoreProducts(const AdapterArgs& args, const AdapterTile& tile,
                                              int first_rank) {
  const int index = threadIdx.x / kAdapterRankMultiple;
  const int rank = threadIdx.x % kAdapterRankMultiple;
  const int row = index < kAdapterTileRows ? GetInputRow(args, tile, index) : kNoRow;
  if (row == kNoRow) return;
  float sum = 0;
#pragma unroll
  for (const auto& sums : GetSharedMemoryAs<ShrinkPartialSums>()) sum += sums[index][rank];
  args.products[static_cast<size_t>(row) * kAdapterProductColumns + first_rank + rank] =
      static_cast<Bf16>(PackBf16(sum, 0));
}

__global__ void __launch_bounds__(kShrinkThreads, 1) ShrinkKernel(AdapterArgs args) {
  TriggerDependentLaunch();
  const AdapterTileRange range = *args.tile_range;
  GridDependencySync();
  for (int i = range.first_tile + blockIdx.y; i < range.end_tile; i += gridDim.y) {
    const AdapterTile& tile = args.tiles[i];
    if (tile.matrices == nullptr) continue;
    const DeviceMatrixUpdates& matrix = tile.matrices[args.site.matrix_index];
    for (int rank = blockIdx.x * kAdapterRankMultiple; rank < matrix.total_rank;
         rank += kShrinkRankBlocks * kAdapterRankMultiple) {
      ComputeShrinkPartialSums(args, tile,
                               matrix.a + static_cast<size_t>(rank) * args.input.num_columns);
      __syncthreads();
      StoreProducts(args, tile, rank);
      __syncthreads();
    }
  }
}

// Returns null if no update covers `output`.
__device__ __forceinline__ const DeviceUpdate* FindUpdate(const AdapterArgs& args,
                                                          const AdapterTile& tile, int output) {
  if (tile.matrices == nullptr) return nullptr;
  for (const DeviceUpdate& update : tile.matrices[args.site.matrix_index].updates) {
    if (output >= update.first_output && output < update.first_output + update.num_outputs) {
      return &update;
    }
  }
  return nullptr;
}

__device__ __forceinline__ float LoadGatedBias(const AdapterArgs& args, int output) {
  if (args.bias.gate.data == nullptr) return 0;
  const int num_gates = args.output.num_columns / 2;
  return output < num_gates ? args.bias.gate.data[output] : args.bias.up.data[output - num_gates];
}

// The warp computes kOutputsPerMma outputs of each row of the tile.
__device__ __forceinline__ void ExpandOutputs(const AdapterArgs& args, const AdapterTile& tile,
                                              int first_output) {
  const DeviceUpdate* const update = FindUpdate(args, tile, first_output);
  if (update == nullptr && !args.is_gated) return;
  const int index = GetLaneId() / 4;
  const int rows[] = {GetInputRow(args, tile, index), GetInputRow(args, tile, index + 8)};
  float sums[4] = {};
  if (update != nullptr) {
    const int b_row = min(first_output + index - update->first_output, update->num_outputs - 1);
    for (int k = GetLaneId() % 4 * 4; k < update->rank; k += kAdapterRankMultiple) {
      const Bf16* const products = args.products + update->first_rank + k;
      const auto top = LoadRowOrZeros<uint2>(products, rows[0], kAdapterProductColumns);
      const auto bottom = LoadRowOrZeros<uint2>(products, rows[1], kAdapterProductColumns);
      const auto weights = LoadRowOrZeros<uint2>(update->b + k, b_row, update->rank);
      MmaM16N8K16({top.x, bottom.x, top.y, bottom.y}, weights.x, weights.y, sums);
    }
  }
  const float scale = update == nullptr ? 0 : update->scale;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first_output + GetLaneId() % 4 * 2 + i % 2;
    if (rows[i / 2] == kNoRow || output >= args.output.num_columns) continue;
    float& value = args.output.GetRow(rows[i / 2])[output];
    value = fmaf(scale, sums[i], args.is_gated ? LoadGatedBias(args, output) : value);
  }
}

__global__ void __launch_bounds__(kExpandWarps* kWarpSize) ExpandKernel(AdapterArgs args) {
  TriggerDependentLaunch();
  const AdapterTileRange range = *args.tile_range;
  GridDependencySync();
  const int first_output =
      blockIdx.x * kExpandBlockOutputs + GetWarpId() * kMmasPerWarp * kOutputsPerMma;
  for (int i = range.first_tile + blockIdx.y; i < range.end_tile; i += gridDim.y) {
#pragma unroll
    for (int mma_index = 0; mma_index < kMmasPerWarp; ++mma_index) {
      const int output = first_output + mma_index * kOutputsPerMma;
      if (output < args.output.num_columns) ExpandOutputs(args, args.tiles[i], output);
    }
  }
}

}  // namespace

cudaError_t ApplyAdapters(cudaStream_t stream, const AdapterArgs& args) {
  // A graph's grid depends only on the row count. With more adapters than this, blocks loop.
  constexpr int kExpectedAdapters = 8;
  const int num_rows = args.input.num_rows;
  const int num_tile_blocks = std::min(num_rows, kExpectedAdapters + num_rows / kAdapterTileRows);
  const cudaError_t error = LaunchWithPdl(
      stream, {dim3(kShrinkRankBlocks, num_tile_blocks), kShrinkThreads, sizeof(ShrinkPartialSums)},
      ShrinkKernel, args);
  if (error != cudaSuccess) return error;
  const dim3 grid(CeilDiv(args.output.num_columns, kExpandBlockOutputs), num_tile_blocks);
  return LaunchWithPdl(stream, {grid, kExpandWarps * kWarpSize}, ExpandKernel, args);
}

}  // namespace caravan::cuda
