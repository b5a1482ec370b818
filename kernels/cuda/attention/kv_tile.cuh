#pragma once

#include "base/numbers.h"
#include "kernels/cuda/attention/kv_layout.h"
#include "kernels/cuda/attention/task.h"
#include "kernels/cuda/vectors.cuh"

// Tiles of keys and values in shared memory, and the pipeline that loads them from the KV cache.

namespace caravan::cuda {

inline constexpr int kKvTileTokens = 64;
static_assert(kMinKvSegmentTokens % kKvTileTokens == 0);

// [token][column], in panels of 64 columns with the 128-byte swizzle: the 16-byte chunks of a row
// are permuted by the token's index, so the eight rows of a fragment lie in different banks.
template <int kHeadSize>
struct SwizzledTile {
  __device__ __forceinline__ Bf16* GetAddress(int token, int column) {
    return &panels[column / 64][token][(column % 64) ^ (token % 8 * 8)];
  }

  Bf16 panels[kHeadSize / 64][kKvTileTokens][64];
};

template <int kHeadSize>
struct KvTile {
  SwizzledTile<kHeadSize> parts[2];  // Indexed by KvLayer::Part.
};

// The pipeline's shared memory: 64 KiB of bf16 tiles, or one bf16 tile and about 32 KiB of int8
// tiles.
template <int kHeadSize, typename Element>
struct KvStages {
  static constexpr int kNumStages = 256 / kHeadSize;

  KvTile<kHeadSize> tiles[kNumStages];
};

template <int kHeadSize>
struct KvStages<kHeadSize, int8_t> {
  static constexpr int kNumStages = 256 / kHeadSize;

  KvTile<kHeadSize> dequantized_tile;
  int8_t elements[kNumStages][2][kKvTileTokens][kHeadSize];
  float scales[kNumStages][2][kKvTileTokens];
};

// Attention's only reads of the KV cache. Each warp copies consecutive tokens of a tile, which lie
// in one block. Slots outside the task's range may be uninitialized or have no block, so they are
// filled with zeros, as are the columns past the head.
template <int kHeadSize, typename Element, int kNumWarps>
class KvTileLoader {
 public:
  using Stages = KvStages<kHeadSize, Element>;

  // No query of the task attends to a position before `window_start`.
  __device__ KvTileLoader(const KvLayer& cache, const AttentionTask& task, int window_start,
                          const BlockId* block_table, int kv_head, Stages& stages)
      : cache_(cache),
        task_(task),
        begin_tile_(max(task.kv_begin, window_start) / kKvTileTokens),
        block_table_(block_table),
        kv_head_(kv_head),
        stages_(stages) {}

  __device__ int begin_tile() const { return begin_tile_; }
  __device__ int end_tile() const { return CeilDiv(task_.kv_end, kKvTileTokens); }

  // Prefetches the tiles of one segment, which is allowed before GridDependencySync.
  __device__ __forceinline__ void PrefetchToL2() const {
    constexpr int kLineElements = 128 / sizeof(Element);
#pragma unroll
    for (int i = 0; i < kMinKvSegmentTokens / kKvTileTokens; ++i) {
      const int position = GetWarpPosition(begin_tile() + i);
      const int offset = kLineElements * GetLaneId();
      if (offset >= min(CountValidTokens(position), kWarpTokens) * cache_.head_size) continue;
      cuda::PrefetchToL2(GetSource(KvLayer::kKey, position) + offset);
      cuda::PrefetchToL2(GetSource(KvLayer::kValue, position) + offset);
    }
  }

  // Starts the copies of the first tiles. The stages must be unused.
  __device__ __forceinline__ void FillPipeline() const {
#pragma unroll
    for (int i = 0; i < Stages::kNumStages - 1; ++i) StartCopy(begin_tile() + i);
  }

  // All threads of the block must call WaitForTile for each tile in order. A call invalidates
  // the previous tile.
  __device__ __forceinline__ KvTile<kHeadSize>& WaitForTile(int tile) const {
    if constexpr (Stages::kNumStages > 1) WaitForAsyncCopies<Stages::kNumStages - 2>();
    __syncthreads();
    StartCopy(tile + Stages::kNumStages - 1);
    if constexpr (Stages::kNumStages == 1) {  // Only other thread blocks overlap this copy.
      WaitForAsyncCopies<0>();
      __syncthreads();
    }
    if constexpr (kIsInt8) {
      DequantizeTile(tile);
      __syncthreads();
      return stages_.dequantized_tile;
    } else {
      return stages_.tiles[GetStage(tile)];
    }
  }

 private:
  static constexpr bool kIsInt8 = sizeof(Element) == 1;
  static constexpr int kWarpTokens = kKvTileTokens / kNumWarps;
  static constexpr int kLaneElements = 16 / sizeof(Element);
  static constexpr int kTokenLanes = kHeadSize / kLaneElements;

  // Commits a group even past the last tile, so that the number of pending groups is constant.
  __device__ __forceinline__ void StartCopy(int tile) const {
    if (tile < end_tile()) {
      const int num_valid_tokens = CountValidTokens(GetWarpPosition(tile));
      CopyWarpTokens(num_valid_tokens > 0 ? GetWarpPosition(tile) : task_.kv_begin,
                     num_valid_tokens, GetStage(tile));
    }
    CommitAsyncCopies();
  }

  __device__ __forceinline__ void CopyWarpTokens(int position, int num_valid_tokens,
                                                 int stage) const {
    const Element* const sources[2] = {GetSource(KvLayer::kKey, position),
                                       GetSource(KvLayer::kValue, position)};
    const int first_token = GetWarpId() * kWarpTokens;
    const int column = GetLaneId() % kTokenLanes * kLaneElements;
    const int source_column = min(column, cache_.head_size - kLaneElements);
    const int num_copied_tokens = column == source_column ? num_valid_tokens : 0;
#pragma unroll
    for (int i = 0; i < kWarpTokens; i += kWarpSize / kTokenLanes) {
      const int token = i + GetLaneId() / kTokenLanes;
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        void* destination = nullptr;
        if constexpr (kIsInt8) {
          destination = &stages_.elements[stage][part][first_token + token][column];
        } else {
          destination = stages_.tiles[stage].parts[part].GetAddress(first_token + token, column);
        }
        CopyAsync(destination, sources[part] + token * cache_.head_size + source_column,
                  token < num_copied_tokens);
      }
    }
    if constexpr (kIsInt8) {
      const auto part = static_cast<KvLayer::Part>(GetLaneId() % 2);
      if (const int token = GetLaneId() / 2 * 4; token < kWarpTokens) {
        CopyAsync(&stages_.scales[stage][part][first_token + token],
                  cache_.GetScale(part, GetSlot(position), kv_head_) + token,
                  token < num_valid_tokens);
      }
    }
  }

  __device__ __forceinline__ void DequantizeTile(int tile) const {
    const int num_valid_tokens = CountValidTokens(GetWarpPosition(tile));
#pragma unroll 2
    for (int i = 4 * GetLaneId(); i < kWarpTokens * kHeadSize; i += 4 * kWarpSize) {
      const int token = GetWarpId() * kWarpTokens + i / kHeadSize;
      const int column = i % kHeadSize;
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const float scale =
            i / kHeadSize < num_valid_tokens ? stages_.scales[GetStage(tile)][part][token] : 0;
        StoreVec4(LoadVec4(&stages_.elements[GetStage(tile)][part][token][column]) * scale,
                  stages_.dequantized_tile.parts[part].GetAddress(token, column));
      }
    }
  }

  __device__ static unsigned GetStage(unsigned tile) { return tile % Stages::kNumStages; }

  __device__ static int GetWarpPosition(int tile) {
    return tile * kKvTileTokens + GetWarpId() * kWarpTokens;
  }

  // The number of tokens from `position` to the task's end, or at most 0 if `position` is outside
  // the task.
  __device__ int CountValidTokens(int position) const {
    return position < task_.kv_begin ? 0 : task_.kv_end - position;
  }

  __device__ KvLayer::Slot GetSlot(unsigned position) const {
    return {block_table_[position / cache_.tokens_per_block],
            static_cast<int>(position % cache_.tokens_per_block)};
  }

  __device__ const Element* GetSource(KvLayer::Part part, int position) const {
    return cache_.GetAddress<Element>(part, GetSlot(position), kv_head_);
  }

  const KvLayer& cache_;
  const AttentionTask& task_;
  const int begin_tile_;
  const BlockId* const block_table_;
  const int kv_head_;
  Stages& stages_;
};

}  // namespace caravan::cuda
