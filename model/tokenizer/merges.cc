#include "model/tokenizer/merges.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/json.h"

namespace caravan::tokenizer {
namespace {

using TokenPair = std::pair<absl::string_view, absl::string_view>;

// A merge is either "left right" or ["left", "right"].
std::optional<TokenPair> ReadTokenPair(const Json& merge) {
  const auto view_string = [](const Json& json) -> absl::string_view {
    return json.get_ref<const std::string&>();
  };
  if (merge.is_string() && std::ranges::count(view_string(merge), ' ') == 1) {
    return TokenPair(absl::StrSplit(view_string(merge), ' '));
  }
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return TokenPair(view_string(merge[0]), view_string(merge[1]));
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<MergeTable> MergeTable::Parse(const JsonNode& node, const Vocabulary& vocabulary) {
  const Json& merges = node.json();
  if (!merges.is_array()) return node.MakeExpectedError("an array");
  MergeTable table;
  table.rules_.reserve(merges.size());
  for (int rank = 0; rank < merges.size(); ++rank) {
    const std::optional<TokenPair> pair = ReadTokenPair(merges[rank]);
    if (!pair) {
      return node.MakeError("merge %d is not a pair of tokens: %s", rank,
                            JsonNode(merges[rank]).FormatValue());
    }
    const auto find_id = [&](absl::string_view token) -> absl::StatusOr<TokenId> {
      if (const std::optional<TokenId> id = vocabulary.TokenToId(token)) return *id;
      return node.MakeError("merge %d requires \"%s\", which is not in the vocabulary", rank,
                            token);
    };
    const auto [left, right] = *pair;
    ASSIGN_OR_RETURN(const TokenId left_id, find_id(left));
    ASSIGN_OR_RETURN(const TokenId right_id, find_id(right));
    ASSIGN_OR_RETURN(const TokenId merged_id, find_id(absl::StrCat(left, right)));
    table.rules_[MakePairKey(left_id, right_id)] = {rank, merged_id};
    table.mergeable_boundaries_.set(MakeBoundaryIndex(left, right));
  }
  return table;
}

inline SymbolMerger::Candidate SymbolMerger::ComputeCandidate(int left_index) {
  Symbol& symbol = symbols_[left_index];
  if (symbol.next_index == symbols_.size()) return kNoCandidate;
  const MergeTable::Rule* const rule =
      merge_table_.FindRule(symbol.token_id, symbols_[symbol.next_index].token_id);
  if (rule == nullptr) return kNoCandidate;
  symbol.merged_id = rule->merged_id;
  return static_cast<Candidate>(rule->rank) << 32 | left_index;
}

inline void SymbolMerger::UpdateCandidate(int left_index, Candidate candidate) {
  for (size_t node = symbols_.size() + left_index; node > 0; node /= 2) {
    tournament_tree_[node] = candidate;
    candidate = std::min(candidate, tournament_tree_[node ^ 1]);
  }
}

void SymbolMerger::MergeAndFlush(std::vector<TokenId>& token_ids) {
  const int num_symbols = symbols_.size();
  if (num_symbols == 0) return;
  tournament_tree_.resize(std::max(tournament_tree_.size(), 2 * symbols_.size()));
  for (int i = 0; i < num_symbols; ++i) {
    symbols_[i].previous_index = std::max(i - 1, 0);
    symbols_[i].next_index = i + 1;
    tournament_tree_[num_symbols + i] = ComputeCandidate(i);
  }
  for (size_t i = num_symbols - 1; i > 0; --i) {
    tournament_tree_[i] = std::min(tournament_tree_[2 * i], tournament_tree_[2 * i + 1]);
  }

  while (tournament_tree_[1] != kNoCandidate) {
    const int left_index = static_cast<uint32_t>(tournament_tree_[1]);
    Symbol& symbol = symbols_[left_index];
    const int right_index =
        std::exchange(symbol.next_index, symbols_[symbol.next_index].next_index);
    symbol.token_id = symbol.merged_id;
    if (symbol.next_index < num_symbols) symbols_[symbol.next_index].previous_index = left_index;
    const Candidate previous_candidate = ComputeCandidate(symbol.previous_index);
    const Candidate left_candidate = ComputeCandidate(left_index);
    UpdateCandidate(right_index, kNoCandidate);
    UpdateCandidate(symbol.previous_index, previous_candidate);
    UpdateCandidate(left_index, left_candidate);
  }
  for (int i = 0; i < num_symbols; i = symbols_[i].next_index) {
    token_ids.push_back(symbols_[i].token_id);
  }
  symbols_.clear();
}

}  // namespace caravan::tokenizer
