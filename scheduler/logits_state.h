#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/batch.h"
#include "scheduler/bad_words/automaton.h"
#include "scheduler/request_params.h"

namespace caravan {

// The part of a request's penalties, logit_bias, bad_words and min_tokens that does not depend on
// the output. It is immutable, and the request's sequences share it.
class LogitsState {
 public:
  // A prompt with more than kMaxPromptAdjustments distinct tokens uses a bitmask for the repetition
  // penalty.
  static constexpr int kMaxPromptAdjustments = 1024;

  // Returns null if `params` adjusts no logit. The time is linear in the size of `params`, so the
  // engine thread must not call it. `vocabulary` must outlive the result.
  static std::shared_ptr<const LogitsState> Create(const RequestParams& params,
                                                   const VocabularyIndex& vocabulary);

  // An upper bound of Create(params, ...)->CountHeapBytes(), which reads only sizes.
  static int64_t EstimateHeapBytes(const RequestParams& params, int vocab_size);

  LogitsState(const RequestParams& params, const VocabularyIndex& vocabulary);
  LogitsState(const LogitsState&) = delete;
  LogitsState& operator=(const LogitsState&) = delete;

  // Includes the object itself.
  int64_t CountHeapBytes() const;

  // Sorted by token. If `output_index` < min_tokens, the adjustments also ban the stop tokens.
  std::span<const LogitAdjustment> GetAdjustments(int output_index) const {
    return output_index < min_tokens_ ? min_tokens_adjustments_ : adjustments_;
  }

  // Returns the logit_bias of `token`, or 0.
  float FindBias(TokenId token) const;

  // The prompt's tokens. Empty unless they have a penalty that the adjustments do not list.
  std::span<const BitmaskWord> penalty_bitmask() const { return penalty_bitmask_; }

  // Both are set if the request has bad words. The matcher has consumed the prompt.
  const std::optional<BadWordAutomaton>& bad_word_automaton() const { return bad_word_automaton_; }
  const std::optional<BadWordMatcher>& bad_word_matcher() const { return bad_word_matcher_; }

 private:
  const int min_tokens_;
  std::vector<LogitAdjustment> adjustments_;
  std::vector<LogitAdjustment> min_tokens_adjustments_;
  std::vector<BitmaskWord> penalty_bitmask_;
  std::optional<BadWordAutomaton> bad_word_automaton_;
  std::optional<BadWordMatcher> bad_word_matcher_;
};

}  // namespace caravan
