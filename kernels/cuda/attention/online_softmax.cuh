#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/cuda/attention/kv_tile.cuh"
#include "kernels/cuda/reductions.cuh"

// The arithmetic of attention for one warp, 16 queries and one KV tile.
//
// As in an MMA fragment, a lane has parts of two queries: half 0 is query GetLaneId() / 4, and half
// 1 is query GetLaneId() / 4 + 8. Element e of an accumulator belongs to half e / 2 and to column
// GetLaneColumn() + e % 2.

namespace caravan::cuda {

inline constexpr int kWarpQueries = 16;

__device__ __forceinline__ int GetLaneColumn() { return 2 * (GetLaneId() % 4); }

// Scores of 16 queries and kNumTokens keys.
template <int kNumTokens>
using ScoreFragments = float[kNumTokens / 8][4];

// Converts the probabilities of 16 tokens, from token 16 * `step` on, to the left operand of an
// MMA.
__device__ __forceinline__ void PackProbabilities(
    const ScoreFragments<kKvTileTokens>& probabilities, int step,
    uint32_t (&packed_probabilities)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float (&fragment)[4] = probabilities[2 * step + i / 2];
    packed_probabilities[i] = PackBf16(fragment[i % 2 * 2], fragment[i % 2 * 2 + 1]);
  }
}

// The factors that rescale two partial results to a common maximum.
struct MergeScales {
  __device__ float MergeValues(float earlier_value, float later_value) const {
    return fmaf(later_value, later_scale, earlier_value * earlier_scale);
  }

  float earlier_scale;
  float later_scale;
};

// The online softmax state of one query over a range of tokens, with probabilities
// 2^(score - max_score). Masked tokens leave the state bitwise unchanged.
struct SoftmaxState {
  __device__ MergeScales MergeState(const SoftmaxState& later_state) {
    const float new_max = fmaxf(max_score, later_state.max_score);
    const MergeScales scales = {Exp2(max_score - new_max), Exp2(later_state.max_score - new_max)};
    max_score = new_max;
    exp_sum = scales.MergeValues(exp_sum, later_state.exp_sum);
    return scales;
  }

  float max_score = -FLT_MAX;  // Finite, so that a difference of maxima is never NaN.
  float exp_sum = 0;
};

// The unnormalized outputs of 16 queries, for kNumColumns of the head's columns.
template <int kNumColumns>
struct OutputAccumulator {
  // Merges a finished segment, whose `exp_sum` is not yet reduced over its four lanes, and resets
  // `segment`.
  __device__ __forceinline__ void MergeSegment(OutputAccumulator& segment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      segment.softmax[half].exp_sum = WarpReduce<4>(segment.softmax[half].exp_sum, Sum());
      const MergeScales scales = softmax[half].MergeState(segment.softmax[half]);
#pragma unroll
      for (int i = 0; i < kNumColumns / 4; ++i) {
        float& value = values[i / 2][2 * half + i % 2];
        value = scales.MergeValues(value, segment.values[i / 2][2 * half + i % 2]);
      }
    }
    segment = {};
  }

  // Converts one half's scores to probabilities, and rescales its outputs to the new maximum.
  __device__ __forceinline__ void UpdateOnlineSoftmax(int half, float scale,
                                                      ScoreFragments<kKvTileTokens>& scores) {
    float new_max = -INFINITY;
#pragma unroll
    for (const auto& fragment : scores) {
      new_max = fmaxf(new_max, fmaxf(fragment[2 * half], fragment[2 * half + 1]));
    }
    SoftmaxState& state = softmax[half];
    new_max = fmaxf(state.max_score, WarpReduce<4>(new_max, Max()) * scale);

    const float rescale = Exp2(state.max_score - new_max);
    state = {new_max, state.exp_sum * rescale};
#pragma unroll
    for (int i = 0; i < kNumColumns / 4; ++i) values[i / 2][2 * half + i % 2] *= rescale;
#pragma unroll
    for (int i = 0; i < kKvTileTokens / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = Exp2(fmaf(score, scale, -new_max));
      state.exp_sum += score;
    }
  }

  template <int kHeadSize>
  __device__ __forceinline__ void AccumulatePv(const ScoreFragments<kKvTileTokens>& probabilities,
                                               SwizzledTile<kHeadSize>& tile, int first_column) {
    const int token = GetLaneId() % 16;
    const int column = first_column + GetLaneId() / 16 * 8;
#pragma unroll
    for (int j = 0; j < kKvTileTokens / 16; ++j) {
      uint32_t packed_probabilities[4];
      PackProbabilities(probabilities, j, packed_probabilities);
#pragma unroll
      for (int i = 0; i < kNumColumns / 16; ++i) {
        uint32_t fragments[4];
        LdMatrixX4Trans(tile.GetAddress(16 * j + token, 16 * i + column), fragments);
        MmaM16N8K16(packed_probabilities, fragments[0], fragments[1], values[2 * i]);
        MmaM16N8K16(packed_probabilities, fragments[2], fragments[3], values[2 * i + 1]);
      }
    }
  }

  SoftmaxState softmax[2];
  float values[kNumColumns / 8][4] = {};
};

template <int kHeadSize>
class QueryFragments {
 public:
  __device__ __forceinline__ void LoadQuery(int half, const float* query, int head_size) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; ++i) {
      const float2 pair = 8 * i < head_size
                              ? *reinterpret_cast<const float2*>(query + 8 * i + GetLaneColumn())
                              : float2{};
      fragments_[i / 2][2 * (i % 2) + half] = PackBf16(pair.x, pair.y);
    }
  }

  // Adds the scores of the tile's keys from `first_token` on.
  template <int kNumFragments>
  __device__ __forceinline__ void ComputeQk(SwizzledTile<kHeadSize>& tile, int first_token,
                                            float (&scores)[kNumFragments][4]) const {
    const int token = first_token + GetLaneId() % 8 + GetLaneId() / 16 * 8;
    const int column = GetLaneId() / 8 % 2 * 8;
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kNumFragments / 2; ++j) {
        uint32_t keys[4];
        LdMatrixX4(tile.GetAddress(16 * j + token, 16 * i + column), keys);
        MmaM16N8K16(fragments_[i], keys[0], keys[1], scores[2 * j]);
        MmaM16N8K16(fragments_[i], keys[2], keys[3], scores[2 * j + 1]);
      }
    }
  }

 private:
  uint32_t fragments_[kHeadSize / 16][4];
};

// Masks the keys after the query and before its window. `query_offset` is the query's position
// relative to the tile's first token.
__device__ __forceinline__ void ApplyCausalMask(int half, int query_offset, int window_size,
                                                ScoreFragments<kKvTileTokens>& scores) {
  if (query_offset >= kKvTileTokens - 1 && query_offset < window_size) return;
#pragma unroll
  for (int i = 0; i < kKvTileTokens / 4; ++i) {
    const unsigned distance = query_offset - (GetLaneColumn() + i / 2 * 8 + i % 2);
    if (distance >= static_cast<unsigned>(window_size)) scores[i / 2][2 * half + i % 2] = -INFINITY;
  }
}

}  // namespace caravan::cuda
