#pragma once

#include <cuda_runtime.h>

#include <span>

#include "base/numbers.h"
#include "kernels/batch.h"
#include "kernels/tensor.h"

namespace caravan::cuda {

// A row is divided into segments of this many tokens, each of which one warp reads.
inline constexpr int kVocabSegmentTokens = 512;
inline constexpr int kMaxBlocksPerRow = 32;
inline constexpr int kNumHistogramBins = 2048;
inline constexpr int kMaxCandidates = 8192;
// Bounds the memory for adjusted logits. Rows without adjustments have no such limit.
inline constexpr int kMaxAdjustedRows = 128;

constexpr int GetAdjustedRowStride(int vocab_size) { return RoundUp(vocab_size, 4); }

// Each pass is a kernel that reads the row once. A row skips the passes that its SamplingRequest
// does not need.
enum class SamplingPass {
  kScan,       // The maximum and the log-probabilities.
  kAdjust,     // The adjusted copy of the row, which the later passes read instead.
  kRescan,     // The maximum after the adjustments.
  kHistogram,  // The bins in which the top-k and top-p cutoffs lie.
  kSelect,     // The cutoffs, from the candidates in those bins.
  kSample,     // The token, by inverting the CDF.
  kDone,
};

// The state carried from one pass to the next. Masses are unnormalized probabilities in fixed
// point.
struct SamplingState {
  SamplingPass next_pass;
  bool is_adjusted;
  float raw_max;  // raw_max and raw_log_sum exclude the adjustments.
  float raw_log_sum;
  float max_score;
  float bin_scale;
  float cutoff;  // Lower scores are filtered out.

  int top_k_bin;        // kNumHistogramBins if top-k keeps every token.
  int first_top_p_bin;  // The range of bins is empty if top-p is disabled.
  int last_top_p_bin;
  unsigned long long top_k_index;  // Of the last kept token, in its bin.
  unsigned long long mass_before_top_k_bin;
  unsigned long long mass_before_top_p_bins;
};

// The global memory in which a row's thread blocks combine their results.
struct SamplingRowWorkspace {
  SamplingState state;

  // The counts and bin_masses are 0 between passes.
  int arrival_count;
  int num_candidates;
  unsigned bin_counts[kNumHistogramBins];
  unsigned long long bin_masses[kNumHistogramBins];

  float candidates[kMaxCandidates];
  unsigned long long block_best_ranks[kMaxBlocksPerRow];
  float block_minima[kMaxBlocksPerRow];
  unsigned long long block_top_ranks[kMaxBlocksPerRow * kMaxTopLogprobs];
};

struct SegmentSums {
  float2 softmax;  // The maximum, and the sum of exp(logit - maximum).
  unsigned long long mass;
};

// The arrays of samples start at the sample of the first row of `logits`.
struct SamplingArgs {
  constexpr int num_segments() const { return CeilDiv(logits.num_columns, kVocabSegmentTokens); }

  Fp32Tensor logits;
  const SamplingRequest* requests;  // Their `adjustments` are not valid.
  TokenId* sampled_tokens;          // For the next step's EmbedTokens.
  SamplingRowWorkspace* row_workspaces;
  SegmentSums* segments;   // [rows][num_segments]
  float* adjusted_logits;  // [rows][GetAdjustedRowStride]

  // In pinned host memory, because their size has no bound. A row reads each element at most once.
  const SampleAdjustments* sample_adjustments;  // Null if the batch has no adjustment.
  const LogitAdjustment* adjustments;
  const BitmaskWord* token_bitmasks;
  SampleResult* results;
};

// Launches the passes that `requests`, a host copy with valid `adjustments`, need.
cudaError_t SampleTokens(cudaStream_t stream, int num_multiprocessors,
                         std::span<const SamplingRequest> requests, const SamplingArgs& args);

}  // namespace caravan::cuda
