#include "scheduler/logits_state.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "absl/container/btree_map.h"

namespace caravan {
namespace {

bool AdjustsLogits(const RequestParams& params) {
  return params.sampling.HasPenalties() || !params.sampling.logit_bias.empty() ||
         !params.bad_words.empty() || (params.min_tokens > 0 && !params.stop_tokens.empty());
}

// Inserts `tokens` in the empty `bitmask`, and returns them without duplicates.
std::vector<TokenId> InsertDistinctTokens(std::span<const TokenId> tokens, BitmaskWord* bitmask) {
  std::vector<TokenId> distinct_tokens;
  for (const TokenId token : tokens) {
    if (!ContainsToken(bitmask, token)) distinct_tokens.push_back(token);
    InsertToken(bitmask, token);
  }
  return distinct_tokens;
}

}  // namespace

std::shared_ptr<const LogitsState> LogitsState::Create(const RequestParams& params,
                                                       const VocabularyIndex& vocabulary) {
  return AdjustsLogits(params) ? std::make_shared<const LogitsState>(params, vocabulary) : nullptr;
}

int64_t LogitsState::EstimateHeapBytes(const RequestParams& params, int vocab_size) {
  if (!AdjustsLogits(params)) return 0;
  int64_t num_bytes = sizeof(LogitsState);
  int64_t num_adjustments = std::ssize(params.sampling.logit_bias);
  if (params.sampling.repetition_penalty != 1) {
    num_adjustments += std::min<int64_t>(std::ssize(params.prompt), kMaxPromptAdjustments);
    if (params.prompt.size() > kMaxPromptAdjustments) {
      num_bytes += GetBitmaskWordCount(vocab_size) * sizeof(BitmaskWord);
    }
  }
  if (params.min_tokens > 0) num_adjustments += num_adjustments + std::ssize(params.stop_tokens);
  if (!params.bad_words.empty()) {
    num_bytes += BadWordAutomaton::EstimateHeapBytes(params.bad_words, vocab_size) +
                 BadWordMatcher::EstimateHeapBytes(params.bad_words);
  }
  return num_bytes + num_adjustments * sizeof(LogitAdjustment);
}

LogitsState::LogitsState(const RequestParams& params, const VocabularyIndex& vocabulary)
    : min_tokens_(params.min_tokens) {
  absl::btree_map<TokenId, LogitAdjustment> adjustment_by_token;
  const auto get_adjustment = [&](TokenId token) -> LogitAdjustment& {
    return adjustment_by_token.try_emplace(token, LogitAdjustment{token}).first->second;
  };
  for (const auto& [token, bias] : params.sampling.logit_bias) get_adjustment(token).bias = bias;

  if (const float penalty = params.sampling.repetition_penalty; penalty != 1) {
    std::vector<BitmaskWord> bitmask(GetBitmaskWordCount(vocabulary.vocab_size()));
    const std::vector<TokenId> prompt_tokens = InsertDistinctTokens(params.prompt, bitmask.data());
    if (prompt_tokens.size() <= kMaxPromptAdjustments) {
      for (const TokenId token : prompt_tokens) get_adjustment(token).penalty = penalty;
    } else {
      // An adjustment overrides the bitmask, so it must include the penalty.
      for (auto& [token, adjustment] : adjustment_by_token) {
        if (ContainsToken(bitmask.data(), token)) adjustment.penalty = penalty;
      }
      penalty_bitmask_ = std::move(bitmask);
    }
  }
  adjustments_.assign_range(std::views::values(adjustment_by_token));

  if (min_tokens_ > 0) {
    for (const TokenId token : params.stop_tokens) {
      get_adjustment(token).bias = -std::numeric_limits<float>::infinity();
    }
    min_tokens_adjustments_.assign_range(std::views::values(adjustment_by_token));
  }
  if (!params.bad_words.empty()) {
    bad_word_matcher_.emplace(bad_word_automaton_.emplace(params.bad_words, vocabulary),
                              params.prompt);
  }
}

int64_t LogitsState::CountHeapBytes() const {
  return sizeof(LogitsState) +
         (adjustments_.capacity() + min_tokens_adjustments_.capacity()) * sizeof(LogitAdjustment) +
         penalty_bitmask_.capacity() * sizeof(BitmaskWord) +
         bad_word_automaton_.transform(&BadWordAutomaton::CountHeapBytes).value_or(0) +
         bad_word_matcher_.transform(&BadWordMatcher::CountHeapBytes).value_or(0);
}

float LogitsState::FindBias(TokenId token) const {
  const auto adjustment =
      std::ranges::lower_bound(adjustments_, token, {}, &LogitAdjustment::token);
  return adjustment != adjustments_.end() && adjustment->token == token ? adjustment->bias : 0;
}

}  // namespace caravan
