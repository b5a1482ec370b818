// Sampling in up to six passes. In each pass, a row's thread blocks read their segments of the row,
// and the last block to finish combines their results and chooses the row's next pass. A result
// depends only on the row and its SamplingRequest, not on the number of blocks.

#include <algorithm>
#include <cstddef>

#include "kernels/cuda/sampling/adjustments.cuh"
#include "kernels/cuda/sampling/logit_row.cuh"

namespace caravan::cuda {
namespace {

using enum SamplingPass;

// The mass of the most probable token. The sum over 2^24 tokens fits in 64 bits.
constexpr float kMaxMass = 0x1p39F;

constexpr bool HasTopKOrTopP(const SamplingRequest& request) {
  return request.top_k > 0 || request.top_p < 1;
}

class RowSampler {
 public:
  __device__ explicit RowSampler(const SamplingArgs& args)
      : args_(args),
        row_{args.logits.GetRow(blockIdx.y), args.logits.num_columns},
        request_(args.requests[blockIdx.y]),
        workspace_(args.row_workspaces[blockIdx.y]),
        segments_(args.segments + blockIdx.y * args.num_segments()),
        state_(workspace_.state),
        mass_scale_(fminf(kLog2E / request_.temperature, FLT_MAX)) {}

  template <SamplingPass kPass>
  __device__ __forceinline__ void RunPass() {
    if (kPass != kScan && state_.next_pass != kPass) return;
    if (kPass > kAdjust && state_.is_adjusted) row_.data = GetAdjustedRow();
    if constexpr (kPass == kAdjust) CopyWithBitmasks(args_, row_, GetAdjustedRow());
    if constexpr (kPass == kScan || kPass == kRescan) ScanLogits</*kIsRaw=*/kPass == kScan>();
    if constexpr (kPass == kHistogram) BuildHistogram();
    if constexpr (kPass == kSelect) CollectCandidates();
    if constexpr (kPass == kSample) SumSegmentMasses();
    if (!ArriveAtCounter(workspace_.arrival_count, gridDim.x, shared_memory_.is_last_block)) return;
    if constexpr (kPass == kScan) FinishScan();
    if constexpr (kPass == kAdjust) FinishAdjust();
    if constexpr (kPass == kRescan) StartSampling(ReduceBestRank());
    if constexpr (kPass == kHistogram) FindCutoffBins();
    if constexpr (kPass == kSelect) SelectCutoff();
    if constexpr (kPass == kSample) SampleToken();
    if (threadIdx.x == 0) workspace_.state = state_;
  }

 private:
  // A raw logit that is not finite makes the best score infinite.
  template <bool kIsRaw>
  __device__ __forceinline__ void ScanLogits() const {
    Rank best_rank = 0;
    float min_score = FLT_MAX;
    row_.ForEachSegment([&](int segment, const LaneLogits& logits) {
      logits.ForEachToken([&](TokenId token, float score) {
        const bool is_finite = fabsf(score) <= FLT_MAX;
        best_rank = Max()(best_rank, MakeRank(token, kIsRaw && !is_finite ? INFINITY : score));
        if (is_finite) min_score = fminf(min_score, score);
      });
      if (kIsRaw && request_.top_logprobs != kNoLogprobs) SumSegmentSoftmax(segment, logits);
    });
    best_rank = BlockReduce(best_rank, Max(), shared_memory_.integer_scratch);
    min_score = BlockReduce(min_score, Min(), shared_memory_.float_scratch);
    if (threadIdx.x == 0) {
      workspace_.block_best_ranks[blockIdx.x] = best_rank;
      workspace_.block_minima[blockIdx.x] = min_score;
    }
    if (!kIsRaw) return;
    SelectTopRanks(
        request_.top_logprobs,
        [&](auto visit) {
          row_.ForEachToken([&](TokenId token, float score) { visit(MakeRank(token, score)); });
        },
        [&](int i, Rank rank) {
          workspace_.block_top_ranks[blockIdx.x * request_.top_logprobs + i] = rank;
        });
  }

  __device__ __forceinline__ void SumSegmentSoftmax(int segment, const LaneLogits& logits) const {
    float segment_max = -FLT_MAX;
    logits.ForEachToken([&](TokenId, float score) { segment_max = fmaxf(segment_max, score); });
    segment_max = WarpReduce(segment_max, Max());
    float sum = 0;
    logits.ForEachToken([&](TokenId, float score) { sum += Exp2((score - segment_max) * kLog2E); });
    sum = WarpReduce(sum, Sum());
    if (GetLaneId() == 0) segments_[segment].softmax = {segment_max, sum};
  }

  __device__ __forceinline__ Rank ReduceBestRank() const {
    const int block = GetLaneId() % gridDim.x;
    return WarpReduce(__ldcg(&workspace_.block_best_ranks[block]), Max());
  }

  __device__ __forceinline__ void FinishScan() {
    const Rank best_rank = ReduceBestRank();
    state_.raw_max = GetScore(best_rank);
    if (state_.raw_max == INFINITY) return WriteResult(kNoToken);
    if (request_.top_logprobs != kNoLogprobs) WriteTopLogprobs();
    if (request_.forced_token != kNoToken) return WriteResult(request_.forced_token);

    state_.is_adjusted =
        args_.sample_adjustments != nullptr && !args_.sample_adjustments[blockIdx.y].empty();
    if (!state_.is_adjusted) return StartSampling(best_rank);
    state_.next_pass = kAdjust;
  }

  __device__ __forceinline__ void FinishAdjust() {
    ApplyAdjustmentRanges(args_, row_, GetAdjustedRow());
    state_.next_pass = kRescan;
  }

  __device__ __forceinline__ void WriteTopLogprobs() {
    float sum = 0;
    for (int segment = threadIdx.x; segment < args_.num_segments(); segment += kSamplingThreads) {
      const float2 softmax = __ldcg(&segments_[segment].softmax);
      sum += softmax.y * Exp2((softmax.x - state_.raw_max) * kLog2E);
    }
    state_.raw_log_sum = logf(BlockReduce(sum, Sum(), shared_memory_.float_scratch));
    SelectTopRanks(
        request_.top_logprobs,
        [&](auto visit) {
          for (int i = threadIdx.x; i < gridDim.x * request_.top_logprobs; i += kSamplingThreads) {
            visit(__ldcg(&workspace_.block_top_ranks[i]));
          }
        },
        [&](int i, Rank rank) {
          args_.results[blockIdx.y].top[i] =
              rank == 0 ? TokenLogprob{kNoToken, -INFINITY}
                        : TokenLogprob{GetToken(rank), ComputeLogprob(GetScore(rank))};
        });
  }

  __device__ __forceinline__ void StartSampling(Rank best_rank) {
    state_.max_score = GetScore(best_rank);
    if (!(fabsf(state_.max_score) <= FLT_MAX)) return WriteResult(kNoToken);
    if (request_.temperature == 0) return WriteResult(GetToken(best_rank));

    const float min_score =
        WarpReduce(__ldcg(&workspace_.block_minima[GetLaneId() % gridDim.x]), Min());
    state_.bin_scale =
        fminf((kNumHistogramBins - 1) / (state_.max_score / 2 - min_score / 2), FLT_MAX);
    state_.cutoff =
        request_.min_p > 0
            ? fmaxf(state_.max_score + request_.temperature * logf(request_.min_p), -FLT_MAX)
            : -FLT_MAX;
    state_.next_pass = HasTopKOrTopP(request_) ? kHistogram : kSample;
  }

  __device__ __forceinline__ void BuildHistogram() const {
    for (int bin = threadIdx.x; bin < kNumHistogramBins; bin += kSamplingThreads) {
      shared_memory_.bin_counts[bin] = 0;
      shared_memory_.bin_masses[bin] = 0;
    }
    __syncthreads();
    row_.ForEachToken([&](TokenId, float score) {
      const int bin = GetBin(score);
      if (bin == kNumHistogramBins) return;
      if (request_.top_k > 0) atomicAdd(&shared_memory_.bin_counts[bin], 1U);
      const Uint64 mass = request_.top_p < 1 ? ComputeMass(score) : 0;
      if (mass > 0) atomicAdd(&shared_memory_.bin_masses[bin], mass);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < kNumHistogramBins; bin += kSamplingThreads) {
      const unsigned token_count = shared_memory_.bin_counts[bin];
      const Uint64 mass = shared_memory_.bin_masses[bin];
      if (token_count > 0) atomicAdd(&workspace_.bin_counts[bin], token_count);
      if (mass > 0) atomicAdd(&workspace_.bin_masses[bin], mass);
    }
  }

  // Top-p applies to the mass that top-k keeps, which is known only to within the top-k bin's mass.
  // So the top-p cutoff is known only to within a range of bins.
  __device__ __forceinline__ void FindCutoffBins() {
    for (int bin = threadIdx.x; bin < kNumHistogramBins; bin += kSamplingThreads) {
      shared_memory_.bin_counts[bin] = __ldcg(&workspace_.bin_counts[bin]);
      shared_memory_.bin_masses[bin] = __ldcg(&workspace_.bin_masses[bin]);
      workspace_.bin_counts[bin] = 0;
      workspace_.bin_masses[bin] = 0;
    }
    __syncthreads();
    const auto get_count = [&](int bin) { return Uint64{shared_memory_.bin_counts[bin]}; };
    const auto get_mass = [&](int bin) { return shared_memory_.bin_masses[bin]; };
    const CumulativeIndex top_k =
        SearchCumulative(kNumHistogramBins, get_count, request_.top_k - Uint64{1});
    state_.top_k_bin = top_k.index;
    state_.top_k_index = top_k.offset;
    state_.first_top_p_bin = 0;
    state_.last_top_p_bin = -1;
    state_.next_pass = kSelect;
    if (request_.top_p >= 1) return;

    const Uint64 min_mass = state_.mass_before_top_k_bin = SumWeights(top_k.index, get_mass);
    const Uint64 max_mass =
        min_mass + (top_k.index < kNumHistogramBins ? get_mass(top_k.index) : 0);
    const CumulativeIndex top_p_start =
        SearchCumulative(kNumHistogramBins, get_mass, GetTopPTarget(min_mass));
    state_.first_top_p_bin = top_p_start.index;
    state_.mass_before_top_p_bins = GetTopPTarget(min_mass) - top_p_start.offset;
    state_.last_top_p_bin =
        SearchCumulative(kNumHistogramBins, get_mass, GetTopPTarget(max_mass)).index;
  }

  __device__ __forceinline__ void CollectCandidates() const {
    row_.ForEachToken([&](TokenId, float score) {
      if (!IsInTopKBin(score) && !IsInTopPBins(score)) return;
      const int candidate_index = atomicAdd(&workspace_.num_candidates, 1);
      if (candidate_index < kMaxCandidates) workspace_.candidates[candidate_index] = score;
    });
  }

  __device__ __forceinline__ void SelectCutoff() {
    // Only thousands of nearly equal scores overflow the candidates. The whole row is then searched
    // instead.
    const int num_candidates = __ldcg(&workspace_.num_candidates);
    const bool has_overflowed = num_candidates > kMaxCandidates;
    const float* const scores = has_overflowed ? row_.data : workspace_.candidates;
    const int num_scores = has_overflowed ? row_.vocab_size : num_candidates;
    const auto for_each_score = [&](auto visit) {
      for (int i = threadIdx.x; i < num_scores; i += kSamplingThreads) visit(__ldcg(scores + i));
    };

    float cutoff = -FLT_MAX;
    if (state_.top_k_bin < kNumHistogramBins) {
      cutoff = SelectScore(
          for_each_score, [&](float score) { return Uint64{IsInTopKBin(score)}; },
          state_.top_k_index);
    }
    if (request_.top_p < 1) {
      const Uint64 kept_mass = state_.mass_before_top_k_bin + SumWeights(num_scores, [&](int i) {
                                 const float score = __ldcg(scores + i);
                                 return IsInTopKBin(score) ? ComputeMass(score, cutoff) : 0;
                               });
      cutoff = SelectScore(
          for_each_score,
          [&](float score) { return IsInTopPBins(score) ? ComputeMass(score, cutoff) : 0; },
          GetTopPTarget(kept_mass) - state_.mass_before_top_p_bins);
    }
    __syncthreads();
    if (threadIdx.x == 0) workspace_.num_candidates = 0;
    state_.cutoff = fmaxf(state_.cutoff, cutoff);
    state_.next_pass = kSample;
  }

  __device__ __forceinline__ void SumSegmentMasses() const {
    row_.ForEachSegment([&](int segment, const LaneLogits& logits) {
      Uint64 mass = 0;
      logits.ForEachToken([&](TokenId, float score) { mass += ComputeMass(score, state_.cutoff); });
      mass = WarpReduce(mass, Sum());
      if (GetLaneId() == 0) segments_[segment].mass = mass;
    });
  }

  __device__ __forceinline__ void SampleToken() {
    const auto get_segment_mass = [&](int segment) { return __ldcg(&segments_[segment].mass); };
    const double total_mass = SumWeights(args_.num_segments(), get_segment_mass);
    const CumulativeIndex segment =
        SearchCumulative(args_.num_segments(), get_segment_mass,
                         static_cast<Uint64>(total_mass * request_.uniform_sample));
    const TokenId first_token = segment.index * kVocabSegmentTokens;
    const CumulativeIndex token = SearchCumulative(
        min(row_.vocab_size - first_token, int{kVocabSegmentTokens}),
        [&](int i) { return ComputeMass(row_.data[first_token + i], state_.cutoff); },
        segment.offset);
    WriteResult(first_token + token.index);
  }

  __device__ __forceinline__ void WriteResult(TokenId token) {
    float logprob = 0;
    if (token != kNoToken && request_.top_logprobs != kNoLogprobs) {
      logprob = ComputeLogprob(args_.logits.GetRow(blockIdx.y)[token]);
    }
    if (threadIdx.x == 0) {
      args_.sampled_tokens[blockIdx.y] = token;
      args_.results[blockIdx.y].chosen = {token, logprob};
    }
    state_.next_pass = kDone;
  }

  __device__ float* GetAdjustedRow() const {
    return args_.adjusted_logits + blockIdx.y * GetAdjustedRowStride(row_.vocab_size);
  }

  __device__ float ComputeLogprob(float raw_logit) const {
    return raw_logit - state_.raw_max - state_.raw_log_sum;
  }

  __device__ Uint64 ComputeMass(float score, float cutoff = -FLT_MAX) const {
    if (!(score >= cutoff)) return 0;
    return static_cast<Uint64>(Exp2((score - state_.max_score) * mass_scale_) * kMaxMass);
  }

  // The cumulative mass must exceed the returned value to reach top_p of `total_mass`.
  __device__ Uint64 GetTopPTarget(Uint64 total_mass) const {
    const double target = ceil(static_cast<double>(total_mass) * request_.top_p);
    return target < 1 ? 0 : static_cast<Uint64>(target) - 1;
  }

  // Bins are of equal width, from the highest score down. A banned token is past the last bin.
  __device__ int GetBin(float score) const {
    if (!(score >= -FLT_MAX)) return kNumHistogramBins;
    return static_cast<int>(
        fminf((state_.max_score / 2 - score / 2) * state_.bin_scale, kNumHistogramBins - 1));
  }

  __device__ bool IsInTopKBin(float score) const {
    return state_.top_k_bin < kNumHistogramBins && GetBin(score) == state_.top_k_bin;
  }

  __device__ bool IsInTopPBins(float score) const {
    return GetBin(score) >= state_.first_top_p_bin && GetBin(score) <= state_.last_top_p_bin;
  }

  const SamplingArgs& args_;
  LogitRow row_;
  const SamplingRequest request_;
  SamplingRowWorkspace& workspace_;
  SegmentSums* const segments_;
  SamplingState state_;  // The same in every thread.
  const float mass_scale_;
  SamplingSharedMemory& shared_memory_ = GetSamplingSharedMemory();
};

template <SamplingPass kPass>
__global__ void __launch_bounds__(kSamplingThreads, 2) SamplingKernel(SamplingArgs args) {
  TriggerAndSyncGrid();
  RowSampler(args).RunPass<kPass>();
}

}  // namespace

cudaError_t SampleTokens(cudaStream_t stream, int num_multiprocessors,
                         std::span<const SamplingRequest> requests, const SamplingArgs& args) {
  constexpr int kBlocksPerMultiprocessor = 8;
  const int blocks_per_row =
      std::min({CeilDiv(kBlocksPerMultiprocessor * num_multiprocessors, args.logits.num_rows),
                CeilDiv(args.num_segments(), kSamplingWarps), kMaxBlocksPerRow});
  const dim3 grid(blocks_per_row, args.logits.num_rows);

  bool has_adjustments = false;
  bool has_temperature = false;
  bool has_filter = false;
  for (const SamplingRequest& request : requests) {
    has_adjustments |= !request.adjustments.empty();
    has_temperature |= request.temperature != 0;
    has_filter |= request.temperature != 0 && HasTopKOrTopP(request);
  }

  constexpr size_t kBytesWithoutBins = offsetof(SamplingSharedMemory, bin_masses);
  constexpr size_t kBytesWithBins = sizeof(SamplingSharedMemory);
  // Without PDL, since the kScan pass may follow the copies of an all-gather.
  cudaError_t error = LaunchKernel(stream, {grid, kSamplingThreads, kBytesWithoutBins},
                                   SamplingKernel<kScan>, args);
  const auto launch_pass_if = [&](bool is_needed, void (*kernel)(SamplingArgs),
                                  size_t shared_bytes) {
    if (!is_needed || error != cudaSuccess) return;
    error = LaunchWithPdl(stream, {grid, kSamplingThreads, shared_bytes}, kernel, args);
  };
  launch_pass_if(has_adjustments, SamplingKernel<kAdjust>, kBytesWithoutBins);
  launch_pass_if(has_adjustments, SamplingKernel<kRescan>, kBytesWithoutBins);
  launch_pass_if(has_filter, SamplingKernel<kHistogram>, kBytesWithBins);
  launch_pass_if(has_filter, SamplingKernel<kSelect>, kBytesWithBins);
  launch_pass_if(has_temperature, SamplingKernel<kSample>, kBytesWithoutBins);
  return error;
}

}  // namespace caravan::cuda
