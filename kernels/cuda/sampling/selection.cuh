#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/cuda/reductions.cuh"
#include "kernels/cuda/sampling/sampling.h"

// Order statistics for a whole thread block, without sorting. All sums are of integers, so they do
// not depend on the order of atomics or on how the data is divided among threads.

namespace caravan::cuda {

inline constexpr int kSamplingWarps = 8;
inline constexpr int kSamplingThreads = kSamplingWarps * kWarpSize;

struct CumulativeIndex {
  int index;      // The number of items if the target is not below the total.
  Uint64 offset;  // The target minus the weights before `index`.
};

struct SamplingSharedMemory {
  Uint64 integer_scratch[kSamplingWarps];
  float float_scratch[kSamplingWarps];
  CumulativeIndex search_result;
  bool is_last_block;
  // Only the passes with a histogram allocate bin_masses and bin_counts.
  Uint64 bin_masses[kNumHistogramBins];
  unsigned bin_counts[kNumHistogramBins];
};

__device__ __forceinline__ SamplingSharedMemory& GetSamplingSharedMemory() {
  return GetSharedMemoryAs<SamplingSharedMemory>();
}

// An order-preserving map from float to uint32_t. Adding 0 converts -0 to +0.
__device__ __forceinline__ uint32_t ToOrderedBits(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float FromOrderedBits(uint32_t bits) {
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// A token and its score, ordered by the higher score and then the lower id. 0 is below every rank.
using Rank = Uint64;

__device__ __forceinline__ Rank MakeRank(TokenId token, float score) {
  return Rank{ToOrderedBits(score)} << 32 | static_cast<uint32_t>(~token);
}

__device__ __forceinline__ float GetScore(Rank rank) { return FromOrderedBits(rank >> 32); }
__device__ __forceinline__ TokenId GetToken(Rank rank) { return ~static_cast<TokenId>(rank); }

// Calls `emit_rank(i, rank)` on one thread for each of the `num_ranks` highest ranks, with 0 past
// the last. `for_each_rank(visit)` visits this thread's ranks.
template <typename ForEachRank, typename EmitRank>
__device__ void SelectTopRanks(int num_ranks, ForEachRank for_each_rank, EmitRank emit_rank) {
  Rank selected_rank = ~Rank{0};
  Rank thread_best_rank = selected_rank;
  for (int i = 0; i < num_ranks; ++i) {
    if (thread_best_rank == selected_rank) {
      thread_best_rank = 0;
      for_each_rank([&](Rank rank) {
        if (rank < selected_rank) thread_best_rank = Max()(thread_best_rank, rank);
      });
    }
    selected_rank = BlockReduce(thread_best_rank, Max(), GetSamplingSharedMemory().integer_scratch);
    if (threadIdx.x == 0) emit_rank(i, selected_rank);
  }
}

// The sum of `get_weight(i)` for i below `num_items`.
template <typename GetWeight>
__device__ Uint64 SumWeights(int num_items, GetWeight get_weight) {
  Uint64 sum = 0;
  for (int i = threadIdx.x; i < num_items; i += kSamplingThreads) sum += get_weight(i);
  return BlockReduce(sum, Sum(), GetSamplingSharedMemory().integer_scratch);
}

// The first item at which the cumulative weight exceeds `target`. Never an item of weight 0.
template <typename GetWeight>
__device__ CumulativeIndex SearchCumulative(int num_items, GetWeight get_weight, Uint64 target) {
  SamplingSharedMemory& shared_memory = GetSamplingSharedMemory();
  const int items_per_thread = CeilDiv(num_items, kSamplingThreads);
  const int begin_index = threadIdx.x * items_per_thread;
  Uint64 weight = 0;
  for (int i = begin_index; i < min(begin_index + items_per_thread, num_items); ++i)
    weight += get_weight(i);
  const PrefixSum sum = BlockScan(weight, shared_memory.integer_scratch);
  if (target >= sum.total) return {num_items, target - sum.total};
  if (target >= sum.exclusive && target - sum.exclusive < weight) {
    CumulativeIndex search_result = {begin_index, target - sum.exclusive};
    while (search_result.offset >= (weight = get_weight(search_result.index))) {
      search_result = {search_result.index + 1, search_result.offset - weight};
    }
    shared_memory.search_result = search_result;
  }
  __syncthreads();
  return shared_memory.search_result;
}

// Radix select: the score at which the cumulative weight, in descending order of scores, exceeds
// `target`. `for_each_score(visit)` visits this thread's scores.
template <typename ForEachScore, typename GetWeight>
__device__ float SelectScore(ForEachScore for_each_score, GetWeight get_weight, Uint64 target) {
  constexpr int kDigitBits = 11;
  static_assert(1 << kDigitBits == kNumHistogramBins);
  Uint64* const bins = GetSamplingSharedMemory().bin_masses;
  Uint64 prefix = 0;
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    for (int bin = threadIdx.x; bin < kNumHistogramBins; bin += kSamplingThreads) bins[bin] = 0;
    __syncthreads();
    for_each_score([&](float score) {
      const uint32_t digits = ~ToOrderedBits(score) >> shift;
      if (digits >> kDigitBits != prefix) return;
      if (const Uint64 weight = get_weight(score); weight > 0) {
        atomicAdd(&bins[digits % kNumHistogramBins], weight);
      }
    });
    __syncthreads();
    const CumulativeIndex digit =
        SearchCumulative(kNumHistogramBins, [&](int bin) { return bins[bin]; }, target);
    prefix = prefix << kDigitBits | digit.index;
    target = digit.offset;
  }
  return FromOrderedBits(~static_cast<uint32_t>(prefix));
}

}  // namespace caravan::cuda
