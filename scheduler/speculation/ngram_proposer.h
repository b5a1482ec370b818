#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/ids.h"

namespace caravan {

// Proposes draft tokens for one sequence by prompt lookup: it finds an earlier occurrence of the
// sequence's suffix, and proposes the token that followed it.
class NgramProposer {
 public:
  static constexpr int kMaxMatchTokens = 32;

  struct Proposal {
    TokenId token;
    int match_length;  // In [2, kMaxMatchTokens].
  };

  // Proposes the token after `tokens` and then `draft`. `tokens` must extend the previous call's.
  std::optional<Proposal> ProposeToken(std::span<const TokenId> tokens,
                                       std::span<const TokenId> draft = {});

 private:
  static constexpr int kNoPosition = -1;

  void IndexNewTokens(std::span<const TokenId> tokens);

  // The bigram of position p is (tokens[p - 1], tokens[p]).
  absl::flat_hash_map<uint64_t, int> last_position_by_bigram_;
  // [positions] The previous position with the same bigram.
  std::vector<int> previous_positions_ = {kNoPosition};
};

}  // namespace caravan
