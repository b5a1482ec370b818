#pragma once

#include <bitset>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "base/json_node.h"
#include "model/tokenizer/vocabulary.h"

namespace caravan::tokenizer {

// The ranked BPE rules, each of which merges two adjacent tokens into one.
class MergeTable {
 public:
  struct Rule {
    int rank;
    TokenId merged_id;
  };

  static absl::StatusOr<MergeTable> Parse(const JsonNode& node, const Vocabulary& vocabulary);

  // Returns nullptr if the pair has no rule.
  const Rule* FindRule(TokenId left_id, TokenId right_id) const {
    const auto entry = rules_.find(MakePairKey(left_id, right_id));
    return entry == rules_.end() ? nullptr : &entry->second;
  }

  // Returns false if no rule merges a token that ends with the last byte of `left` and one that
  // starts with the first byte of `right`. The two sides can then be merged independently.
  bool CanMergeAcross(absl::string_view left, absl::string_view right) const {
    return mergeable_boundaries_[MakeBoundaryIndex(left, right)];
  }

 private:
  static uint64_t MakePairKey(uint64_t left_id, TokenId right_id) {
    return left_id << 32 | right_id;
  }

  static int MakeBoundaryIndex(absl::string_view left, absl::string_view right) {
    return static_cast<uint8_t>(left.back()) << 8 | static_cast<uint8_t>(right.front());
  }

  absl::flat_hash_map<uint64_t, Rule> rules_;
  std::bitset<1 << 16> mergeable_boundaries_;
};

// Applies merge rules to a sequence of n symbols in O(n log n). Reuses its buffers across
// sequences.
class SymbolMerger {
 public:
  explicit SymbolMerger(const MergeTable& merge_table) : merge_table_(merge_table) {}

  void AddSymbol(TokenId token_id) { symbols_.push_back({.token_id = token_id}); }

  // Applies rules until none matches, lowest rank first and leftmost first within a rank. Appends
  // the result to `token_ids`, and clears the sequence.
  void MergeAndFlush(std::vector<TokenId>& token_ids);

 private:
  // The rule's rank in the high 32 bits, and the left symbol's index in the low 32 bits.
  using Candidate = uint64_t;
  static constexpr Candidate kNoCandidate = ~Candidate{0};

  // A node of a doubly linked list in `symbols_`.
  struct Symbol {
    TokenId token_id;
    TokenId merged_id;   // The result of merging with the next symbol.
    int previous_index;  // The first symbol points to itself.
    int next_index;
  };

  // Also sets the left symbol's `merged_id`.
  Candidate ComputeCandidate(int left_index);
  void UpdateCandidate(int left_index, Candidate candidate);

  const MergeTable& merge_table_;
  std::vector<Symbol> symbols_;
  // Node i is the minimum of nodes 2i and 2i + 1. Leaf n + i is the candidate of symbol i.
  std::vector<Candidate> tournament_tree_;
};

}  // namespace caravan::tokenizer
