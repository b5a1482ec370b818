#include "scheduler/speculation/ngram_proposer.h"

#include <algorithm>
#include <utility>

namespace caravan {
namespace {

constexpr int kMaxCandidates = 16;

uint64_t PackBigram(TokenId first, TokenId second) {
  return static_cast<uint64_t>(first) << 32 | second;
}

}  // namespace

std::optional<NgramProposer::Proposal> NgramProposer::ProposeToken(std::span<const TokenId> tokens,
                                                                   std::span<const TokenId> draft) {
  IndexNewTokens(tokens);
  const auto get_token = [&](size_t position) {
    return position < tokens.size() ? tokens[position] : draft[position - tokens.size()];
  };
  const int last_position = std::ssize(tokens) + std::ssize(draft) - 1;
  if (last_position < 1) return std::nullopt;
  const auto entry = last_position_by_bigram_.find(
      PackBigram(get_token(last_position - 1), get_token(last_position)));
  if (entry == last_position_by_bigram_.end()) return std::nullopt;

  std::optional<Proposal> best;
  int candidate = draft.empty() ? previous_positions_.back() : entry->second;
  for (int i = 0; i < kMaxCandidates && candidate != kNoPosition; ++i) {
    int length = 2;
    while (length < std::min(candidate + 1, kMaxMatchTokens) &&
           tokens[candidate - length] == get_token(last_position - length)) {
      ++length;
    }
    if (!best || length > best->match_length) best = {get_token(candidate + 1), length};
    candidate = previous_positions_[candidate];
  }
  return best;
}

void NgramProposer::IndexNewTokens(std::span<const TokenId> tokens) {
  for (size_t position = previous_positions_.size(); position < tokens.size(); ++position) {
    const uint64_t bigram = PackBigram(tokens[position - 1], tokens[position]);
    int& last_position = last_position_by_bigram_.try_emplace(bigram, kNoPosition).first->second;
    previous_positions_.push_back(std::exchange(last_position, position));
  }
}

}  // namespace caravan
