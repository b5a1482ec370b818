#pragma once

#include "kernels/cuda/sampling/selection.cuh"
#include "kernels/cuda/vectors.cuh"

// How the threads of a grid divide a row of logits. The row is blockIdx.y.

namespace caravan::cuda {

// One lane's part of a segment, in registers.
class LaneLogits {
 public:
  __device__ __forceinline__ LaneLogits(const float* row, int vocab_size, int segment)
      : first_token_(segment * kVocabSegmentTokens + 4 * GetLaneId()), vocab_size_(vocab_size) {
#pragma unroll
    for (int i = 0; i < kNumLoads; ++i) {
      const TokenId token = first_token_ + i * kLoadTokens;
      values_[i] = token < vocab_size ? LoadVec4(row + token) : Vec4{};
    }
  }

  // Calls `visit(token, score)`.
  template <typename Visit>
  __device__ __forceinline__ void ForEachToken(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * kNumLoads; ++i) {
      const TokenId token = first_token_ + i / 4 * kLoadTokens + i % 4;
      if (token < vocab_size_) visit(token, values_[i / 4].elements[i % 4]);
    }
  }

  // Stores `transform(first_token, scores)` in `row` for each Vec4, and overwrites the padding. All
  // lanes call `transform` together, so `first_token` may be past the vocabulary.
  template <typename Transform>
  __device__ __forceinline__ void StoreTransformed(Transform transform, float* row) const {
#pragma unroll
    for (int i = 0; i < kNumLoads; ++i) {
      const TokenId token = first_token_ + i * kLoadTokens;
      const Vec4 scores = transform(token, values_[i]);
      if (token < vocab_size_) StoreVec4(scores, row + token);
    }
  }

 private:
  static constexpr int kLoadTokens = 4 * kWarpSize;
  static constexpr int kNumLoads = kVocabSegmentTokens / kLoadTokens;

  const TokenId first_token_;
  const int vocab_size_;
  Vec4 values_[kNumLoads];
};

struct LogitRow {
  // Calls `visit(segment, logits)` for each segment of this warp.
  template <typename Visit>
  __device__ __forceinline__ void ForEachSegment(Visit visit) const {
    for (int segment = blockIdx.x * kSamplingWarps + GetWarpId();
         segment * kVocabSegmentTokens < vocab_size; segment += gridDim.x * kSamplingWarps) {
      visit(segment, LaneLogits(data, vocab_size, segment));
    }
  }

  // Calls `visit(token, score)` for each token of this thread.
  template <typename Visit>
  __device__ __forceinline__ void ForEachToken(Visit visit) const {
    ForEachSegment([&](int, const LaneLogits& logits) { logits.ForEachToken(visit); });
  }

  float* data;  // Padded to a multiple of 4.
  int vocab_size;
};

}  // namespace caravan::cuda
