#pragma once

#include "kernels/cuda/sampling/logit_row.cuh"

// The stages of SampleAdjustments. They write a copy of the row, because log-probabilities are
// those of the unadjusted logits.

namespace caravan::cuda {

// One segment of a token bitmask, divided among the lanes of a warp. The bitmask is in host memory,
// so the warp reads it in one transaction.
class SegmentBitmask {
 public:
  // Every word is `default_word` if `bitmask_offset` is kNoBitmask.
  __device__ __forceinline__ SegmentBitmask(const SamplingArgs& args, int bitmask_offset,
                                            int segment_index, BitmaskWord default_word) {
    const int word_index = segment_index * kNumWords + GetLaneId() % kNumWords;
    const bool has_word =
        bitmask_offset != kNoBitmask && word_index < GetBitmaskWordCount(args.logits.num_columns);
    lane_word_ = has_word ? args.token_bitmasks[bitmask_offset + word_index] : default_word;
  }

  // Returns the word that has the bit of `token`. All lanes must call GetWord together.
  __device__ __forceinline__ BitmaskWord GetWord(TokenId token) const {
    const int source_lane = token / kTokensPerBitmaskWord % kNumWords;
    return static_cast<BitmaskWord>(
        __shfl_xor_sync(kFullMask, static_cast<Uint64>(lane_word_), GetLaneId() ^ source_lane));
  }

 private:
  static constexpr int kNumWords = kVocabSegmentTokens / kTokensPerBitmaskWord;
  static_assert(kNumWords <= kWarpSize);

  BitmaskWord lane_word_;
};

// Copies `row` to `adjusted_row`, applying the penalty and allowed-token bitmasks. Called by all
// thread blocks of the row.
__device__ __forceinline__ void CopyWithBitmasks(const SamplingArgs& args, const LogitRow& row,
                                                 float* adjusted_row) {
  const SampleAdjustments sample = args.sample_adjustments[blockIdx.y];
  const LogitAdjustment penalty = {.token = kNoToken, .penalty = sample.penalty};
  row.ForEachSegment([&](int segment_index, const LaneLogits& logits) {
    const SegmentBitmask penalty_bitmask(args, sample.penalty_bitmask_offset, segment_index, 0);
    const SegmentBitmask allowed_bitmask(args, sample.allowed_bitmask_offset, segment_index, ~0);
    const auto adjust_logits = [&](TokenId first_token, Vec4 logit_vector) {
      const BitmaskWord penalized_word = penalty_bitmask.GetWord(first_token);
      const BitmaskWord allowed_word = allowed_bitmask.GetWord(first_token);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const BitmaskWord bit = GetTokenBit(first_token + i);
        if ((penalized_word & bit) != 0)
          logit_vector.elements[i] = penalty.ApplyToLogit(logit_vector.elements[i]);
        if ((allowed_word & bit) == 0) logit_vector.elements[i] = -INFINITY;
      }
      return logit_vector;
    };
    logits.StoreTransformed(adjust_logits, adjusted_row);
  });
}

// Applies `request_range`, then `sequence_range`, to `adjusted_row` after CopyWithBitmasks. Called
// by one thread block.
__device__ __forceinline__ void ApplyAdjustmentRanges(const SamplingArgs& args, const LogitRow& row,
                                                      float* adjusted_row) {
  const SampleAdjustments sample = args.sample_adjustments[blockIdx.y];
  const auto apply_range = [&](AdjustmentRange range) {
    for (int i = threadIdx.x; i < range.num_adjustments; i += kSamplingThreads) {
      const LogitAdjustment adjustment = args.adjustments[range.offset + i];
      const bool is_allowed =
          sample.allowed_bitmask_offset == kNoBitmask ||
          ContainsToken(args.token_bitmasks + sample.allowed_bitmask_offset, adjustment.token);
      if (is_allowed)
        adjusted_row[adjustment.token] = adjustment.ApplyToLogit(row.data[adjustment.token]);
    }
  };
  apply_range(sample.request_range);
  __syncthreads();
  apply_range(sample.sequence_range);
}

}  // namespace caravan::cuda
