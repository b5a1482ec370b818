#pragma once

#include <algorithm>
#include <limits>

#include "scheduler/options.h"
#include "scheduler/request.h"

namespace caravan {

// The tokens that a step can still schedule, after one for each decoding sequence.
class TokenBudget {
 public:
  TokenBudget(const SchedulerOptions& options, int num_decode_sequences)
      : num_remaining_tokens_(options.max_num_tokens - num_decode_sequences),
        remaining_prefill_cost_(num_decode_sequences > 0
                                    ? options.prefill_limit.max_tokens + 2.0 * num_decode_sequences
                                    : std::numeric_limits<double>::infinity()),
        attention_breakeven_position_(options.prefill_limit.attention_breakeven_position) {}

  // Deducts and returns as many of the sequence's uncomputed tokens as fit: at least 1, unless
  // is_exhausted().
  int ConsumeTokens(const Sequence& sequence) {
    if (is_exhausted()) return 0;
    const int num_uncomputed_tokens = sequence.num_uncomputed_tokens();
    const double cost_per_token = 1 + sequence.num_computed_tokens / attention_breakeven_position_;
    const int num_tokens =
        std::min<double>(std::min(num_uncomputed_tokens, num_remaining_tokens_),
                         std::max(1.0, remaining_prefill_cost_ / cost_per_token));
    num_remaining_tokens_ -= num_tokens;
    has_partial_chunk_ = num_tokens < num_uncomputed_tokens;
    if (!sequence.is_decoding()) remaining_prefill_cost_ -= num_tokens * cost_per_token;
    // The prompt's last token also samples for each other sequence of the request.
    if (sequence.length() == sequence.request.prompt_length()) {
      num_remaining_tokens_ -= sequence.request.params().num_sequences - 1;
    }
    return num_tokens;
  }

  int num_remaining_tokens() const { return num_remaining_tokens_; }
  void ConsumeDraftTokens(int num_tokens) { num_remaining_tokens_ -= num_tokens; }

  // Also true once any sequence has received only part of its uncomputed tokens.
  bool is_exhausted() const {
    return has_partial_chunk_ || num_remaining_tokens_ <= 0 || remaining_prefill_cost_ < 1;
  }

 private:
  int num_remaining_tokens_;
  double remaining_prefill_cost_;
  double attention_breakeven_position_;
  bool has_partial_chunk_ = false;
};

}  // namespace caravan
