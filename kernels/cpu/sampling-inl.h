// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_SAMPLING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_SAMPLING_INL_H_
#undef CARAVAN_KERNELS_CPU_SAMPLING_INL_H_
#else
#define CARAVAN_KERNELS_CPU_SAMPLING_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <span>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// In this file, `padded_size` is a multiple of kPanelColumns, and logits are padded to it with
// -infinity. `probs` are unnormalized probabilities.

// Returns NaN if one of the first `num_values` values is not finite. `values` must be padded.
HWY_INLINE float ReduceMaxIfFinite(const float* values, int num_values) {
  FloatVec lane_maxima = Broadcast(-kInfinity);
  auto is_finite = hn::FirstN(kFloatTag, kNumLanes);
  int i = 0;
  for (; i + kNumLanes <= num_values; i += kNumLanes) {
    lane_maxima = hn::Max(lane_maxima, Load(values + i));
    is_finite = hn::And(is_finite, hn::IsFinite(Load(values + i)));
  }
  if (!hn::AllTrue(kFloatTag, is_finite) ||
      !std::all_of(values + i, values + num_values,
                   [](float value) { return std::isfinite(value); })) {
    return NAN;
  }
  return ReduceMax(i < num_values ? hn::Max(lane_maxima, Load(values + i)) : lane_maxima);
}

// `logits` must contain `target`.
HWY_INLINE int FindFirstIndex(const float* logits, float target) {
  for (int i = 0;; i += kNumLanes) {
    const intptr_t lane = hn::FindFirstTrue(kFloatTag, hn::Eq(Load(logits + i), Broadcast(target)));
    if (lane >= 0) return i + lane;
  }
}

// Sums the vectors `get_term(i)`. Partial float sums are accumulated in a double, which limits the
// rounding error of adding small terms to a large total.
HWY_INLINE double SumTerms(int padded_size, auto get_term) {
  constexpr int kPartialSumSize = 1024;
  double total = 0;
  for (int start = 0; start < padded_size; start += kPartialSumSize) {
    FloatVec partial_sum = hn::Zero(kFloatTag);
    for (int i = start; i < std::min(padded_size, start + kPartialSumSize); i += kNumLanes) {
      partial_sum = hn::Add(partial_sum, get_term(i));
    }
    total += ReduceSum(partial_sum);
  }
  return total;
}

// Writes probs[i] = e^((logits[i] - max_logit) / temperature), and returns their sum.
HWY_INLINE double ExponentiateLogits(const float* logits, int padded_size, float max_logit,
                                     float temperature, float* probs) {
  const FloatVec scale = Broadcast(std::numbers::log2e_v<float> / temperature);
  return SumTerms(padded_size, [&](int i) HWY_ATTR {
    const FloatVec prob = Exp2(hn::Mul(hn::Sub(Load(logits + i), Broadcast(max_logit)), scale));
    Store(prob, probs + i);
    return prob;
  });
}

// Zeroes probs[i] where logits[i] < threshold, and returns the sum of the remaining `probs`.
HWY_INLINE double MaskBelowThreshold(const float* logits, int padded_size, float threshold,
                                     float* probs) {
  return SumTerms(padded_size, [&](int i) HWY_ATTR {
    const auto keep_mask = hn::Ge(Load(logits + i), Broadcast(threshold));
    const FloatVec prob = hn::IfThenElseZero(keep_mask, Load(probs + i));
    Store(prob, probs + i);
    return prob;
  });
}

// With AVX2, Highway 1.0's Compress is several times slower than this table lookup.
HWY_INLINE FloatVec CompressLanes(FloatVec values, hn::Mask<FloatTag> keep_mask) {
#if HWY_TARGET == HWY_AVX2
  static constexpr auto kPermutations = [] {
    std::array<std::array<int32_t, kNumLanes>, 1 << kNumLanes> table{};
    for (int mask = 0; mask < 1 << kNumLanes; ++mask) {
      for (int lane = 0, num_kept_lanes = 0; lane < kNumLanes; ++lane) {
        if ((mask >> lane & 1) != 0) table[mask][num_kept_lanes++] = lane;
      }
    }
    return table;
  }();
  std::array<uint8_t, 8> mask_bits;
  hn::StoreMaskBits(kFloatTag, keep_mask, mask_bits.data());
  return hn::TableLookupLanes(values,
                              hn::SetTableIndices(kFloatTag, kPermutations[mask_bits[0]].data()));
#else
  return hn::Compress(values, keep_mask);
#endif
}

// Returns the highest threshold for which the sum of `probs` over logits >= threshold is at least
// `target_mass`. Each iteration bisects the range of logits, and compacts the side that contains
// the threshold into `candidate_logits` and `candidate_probs`.
HWY_INLINE float FindThreshold(const float* logits, const float* probs, int padded_size,
                               float max_logit, float target_mass, float* candidate_logits,
                               float* candidate_probs) {
  // The first pivot removes the tail, which has nearly all tokens and rarely has the threshold.
  float pivot = std::max(max_logit - 8, kLowestFloat);
  while (true) {
    FloatVec upper_mass = hn::Zero(kFloatTag);
    for (int i = 0; i < padded_size; i += kNumLanes) {
      upper_mass =
          hn::Add(upper_mass,
                  hn::IfThenElseZero(hn::Ge(Load(logits + i), Broadcast(pivot)), Load(probs + i)));
    }
    const bool keep_upper = ReduceSum(upper_mass) >= target_mass;
    if (!keep_upper) target_mass -= ReduceSum(upper_mass);

    const FloatVec lower_bound = Broadcast(keep_upper ? pivot : kLowestFloat);
    const FloatVec upper_bound = Broadcast(keep_upper ? kInfinity : pivot);
    FloatVec lane_min = Broadcast(kInfinity);
    FloatVec lane_max = Broadcast(-kInfinity);
    int num_candidates = 0;
    for (int i = 0; i < padded_size; i += kNumLanes) {
      const FloatVec logit = Load(logits + i);
      const auto keep_mask = hn::And(hn::Ge(logit, lower_bound), hn::Lt(logit, upper_bound));
      lane_min = hn::Min(lane_min, hn::IfThenElse(keep_mask, logit, lane_min));
      lane_max = hn::Max(lane_max, hn::IfThenElse(keep_mask, logit, lane_max));
      Store(CompressLanes(Load(probs + i), keep_mask), candidate_probs + num_candidates);
      Store(CompressLanes(logit, keep_mask), candidate_logits + num_candidates);
      num_candidates += hn::CountTrue(kFloatTag, keep_mask);
    }
    if (num_candidates == 0) return pivot;
    const float min_candidate = ReduceMin(lane_min);
    const float max_candidate = ReduceMax(lane_max);
    if (min_candidate == max_candidate) return min_candidate;

    Store(Broadcast(-kInfinity), candidate_logits + num_candidates);
    logits = candidate_logits;
    probs = candidate_probs;
    padded_size = RoundUp(num_candidates, kNumLanes);
    pivot = std::clamp(min_candidate / 2 + max_candidate / 2,
                       std::nextafter(min_candidate, max_candidate), max_candidate);
  }
}

// Returns the first token at which the cumulative sum of `probs` exceeds `target_mass`. Never
// returns a token with probability 0.
HWY_INLINE int InvertCdf(const float* probs, int padded_size, double target_mass) {
  int panel_start = 0;
  double exclusive_sum = 0;
  double inclusive_sum = 0;
  for (int start = 0; start < padded_size && inclusive_sum <= target_mass; start += kPanelColumns) {
    FloatVec lane_sums = hn::Zero(kFloatTag);
    for (int i = 0; i < kPanelColumns; i += kNumLanes) {
      lane_sums = hn::Add(lane_sums, Load(probs + start + i));
    }
    const float panel_sum = ReduceSum(lane_sums);
    if (panel_sum == 0) continue;
    panel_start = start;
    exclusive_sum = inclusive_sum;
    inclusive_sum += panel_sum;
  }
  int token = panel_start;
  for (int i = panel_start; i < panel_start + kPanelColumns && exclusive_sum <= target_mass; ++i) {
    if (probs[i] > 0) token = i;
    exclusive_sum += probs[i];
  }
  return token;
}

// Applies the temperature, top-k, top-p and min-p, and samples a token. `scratch` is [3][stride].
HWY_INLINE int SampleMultinomial(const float* logits, int padded_size, float max_logit,
                                 const SamplingRequest& request, float* scratch, size_t stride) {
  float* const probs = scratch;
  const auto find_threshold = [&](float target_mass) HWY_ATTR {
    return FindThreshold(logits, probs, padded_size, max_logit, target_mass, scratch + stride,
                         scratch + 2 * stride);
  };
  float top_k_threshold = kLowestFloat;
  if (request.top_k > 0) {
    std::fill_n(probs, padded_size, 1.0F);
    top_k_threshold = find_threshold(static_cast<float>(request.top_k));
  }
  double total_mass =
      ExponentiateLogits(logits, padded_size, max_logit, request.temperature, probs);
  if (request.top_k > 0)
    total_mass = MaskBelowThreshold(logits, padded_size, top_k_threshold, probs);
  float threshold = kLowestFloat;
  if (request.top_p < 1) threshold = find_threshold(static_cast<float>(request.top_p * total_mass));
  if (request.min_p > 0) {
    threshold = std::max(threshold, max_logit + request.temperature * std::log(request.min_p));
  }
  if (threshold > kLowestFloat)
    total_mass = MaskBelowThreshold(logits, padded_size, threshold, probs);
  return InvertCdf(probs, padded_size, request.uniform_sample * total_mass);
}

// Fills `top_logits` with the highest logits, in descending order.
HWY_INLINE void FindTopLogits(const float* logits, int padded_size,
                              std::span<TokenLogprob> top_logits) {
  if (top_logits.empty()) return;
  std::fill(top_logits.begin(), top_logits.end(), TokenLogprob{.logprob = -kInfinity});
  for (int start = 0; start < padded_size; start += kNumLanes) {
    if (hn::AllFalse(kFloatTag,
                     hn::Gt(Load(logits + start), Broadcast(top_logits.back().logprob)))) {
      continue;
    }
    for (int token = start; token < start + kNumLanes; ++token) {
      if (logits[token] <= top_logits.back().logprob) continue;
      size_t rank = top_logits.size() - 1;
      for (; rank > 0 && top_logits[rank - 1].logprob < logits[token]; --rank)
        top_logits[rank] = top_logits[rank - 1];
      top_logits[rank] = {token, logits[token]};
    }
  }
}

// Returns which of the kNumLanes tokens from `first_token` are in `bitmask`.
HWY_INLINE hn::Mask<FloatTag> LoadTokenMask(const BitmaskWord* bitmask, TokenId first_token) {
  static_assert(kTokensPerBitmaskWord % kNumLanes == 0);
  static constexpr auto kTokenBits = [] {
    std::array<BitmaskWord, kTokensPerBitmaskWord> bits{};
    for (TokenId token = 0; token < kTokensPerBitmaskWord; ++token)
      bits[token] = GetTokenBit(token);
    return bits;
  }();
  const Int32Vec word = hn::Set(kInt32Tag, bitmask[first_token / kTokensPerBitmaskWord]);
  const Int32Vec lane_bits = hn::LoadU(kInt32Tag, &kTokenBits[first_token % kTokensPerBitmaskWord]);
  return hn::RebindMask(kFloatTag, hn::TestBit(word, lane_bits));
}

// Writes the adjusted `logits`, with their padding, to `output`.
HWY_INLINE void AdjustLogits(const float* logits, int vocab_size,
                             const SampleAdjustments& adjustments, const Batch& batch,
                             float* output) {
  std::copy_n(logits, PadToPanels(vocab_size), output);
  if (adjustments.penalty_bitmask_offset != kNoBitmask) {
    const BitmaskWord* const bitmask = &batch.token_bitmasks[adjustments.penalty_bitmask_offset];
    const FloatVec penalty = Broadcast(adjustments.penalty);
    for (int i = 0; i < vocab_size; i += kNumLanes) {
      const FloatVec logit = Load(logits + i);
      const FloatVec penalized_logit = hn::IfThenElse(
          hn::Gt(logit, hn::Zero(kFloatTag)), hn::Div(logit, penalty), hn::Mul(logit, penalty));
      Store(hn::IfThenElse(LoadTokenMask(bitmask, i), penalized_logit, logit), output + i);
    }
  }
  for (const AdjustmentRange range : {adjustments.request_range, adjustments.sequence_range}) {
    for (const LogitAdjustment& adjustment :
         std::span(batch.adjustments).subspan(range.offset, range.num_adjustments)) {
      output[adjustment.token] = adjustment.ApplyToLogit(logits[adjustment.token]);
    }
  }
  if (adjustments.allowed_bitmask_offset != kNoBitmask) {
    const BitmaskWord* const bitmask = &batch.token_bitmasks[adjustments.allowed_bitmask_offset];
    for (int i = 0; i < vocab_size; i += kNumLanes) {
      Store(hn::IfThenElse(LoadTokenMask(bitmask, i), Load(output + i), Broadcast(-kInfinity)),
            output + i);
    }
  }
}

inline void SampleFromLogits(float* logits, int vocab_size, const SamplingRequest& request,
                             const Batch& batch, float* scratch, SampleResult& result) {
  const int padded_size = PadToPanels(vocab_size);
  const size_t stride = GetSamplingScratchSize(vocab_size) / 4;
  std::fill(logits + vocab_size, logits + padded_size, -kInfinity);
  result.chosen = {};
  const float max_logit = ReduceMaxIfFinite(logits, vocab_size);
  if (std::isnan(max_logit)) return;

  TokenId token = request.forced_token;
  if (token == kNoToken) {
    const float* adjusted_logits = logits;
    float adjusted_max = max_logit;
    if (!request.adjustments.empty()) {
      AdjustLogits(logits, vocab_size, request.adjustments, batch, scratch);
      adjusted_logits = scratch;
      adjusted_max = ReduceMax(adjusted_logits, padded_size);
      // On Highway's portable target, the maximum of all -infinity is kLowestFloat.
      if (!std::isfinite(adjusted_max) || adjusted_max == kLowestFloat) return;
    }
    token = request.temperature == 0 ? FindFirstIndex(adjusted_logits, adjusted_max)
                                     : SampleMultinomial(adjusted_logits, padded_size, adjusted_max,
                                                         request, scratch + stride, stride);
  }
  result.chosen.token = token;
  if (request.top_logprobs == kNoLogprobs) return;

  const auto log_exp_sum =
      static_cast<float>(std::log(ExponentiateLogits(logits, padded_size, max_logit, 1, scratch)));
  result.chosen.logprob = logits[token] - max_logit - log_exp_sum;
  const std::span<TokenLogprob> top_logits(result.top.data(), request.top_logprobs);
  FindTopLogits(logits, padded_size, top_logits);
  for (TokenLogprob& entry : top_logits) entry.logprob = entry.logprob - max_logit - log_exp_sum;
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
