#pragma once

// Bad words are matched against the bytes of the tokens, so every tokenization of a word is banned.
// An occurrence counts only if each of its ends is at a token boundary or at a word boundary within
// a token. "ass" therefore bans the tokens " ass" and "(ass", and "s" after " as", but not "class".

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "scheduler/bad_words/csr_lists.h"
#include "scheduler/bad_words/vocabulary_index.h"

namespace caravan {

// An Aho-Corasick automaton of one request's bad words. Immutable.
class BadWordAutomaton {
 public:
  // An upper bound of CountHeapBytes().
  static int64_t EstimateHeapBytes(std::span<const std::string> words, int vocab_size);

  // `words` is not empty, and each has 1 to 65,535 bytes of UTF-8. `vocabulary` must outlive the
  // automaton.
  BadWordAutomaton(std::span<const std::string> words, const VocabularyIndex& vocabulary);

  // The tokens that contain no whole word.
  std::span<const BitmaskWord> allowed_tokens() const { return allowed_tokens_; }

  // False if allowed_tokens() is all that the words imply, whatever the preceding text.
  bool has_completions() const { return completions_.num_values() > 0; }

  int64_t CountHeapBytes() const;

 private:
  friend class BadWordMatcher;

  static constexpr int kRootNode = 0;

  // A prefix of a word. Nodes are in breadth-first order, and siblings are sorted by `byte`.
  struct Node {
    int first_child = 0;  // The children end at the next node's first_child.
    int suffix_link = 0;  // The node of the longest proper suffix that is in the trie.
    uint16_t depth = 0;   // In bytes.
    uint8_t byte = 0;     // The last byte of the prefix.
  };

  // `words` must be distinct and ascending. BuildTrie returns which nodes are whole words.
  std::vector<bool> BuildTrie(std::span<const absl::string_view> words);
  void BuildCompletions(std::span<const absl::string_view> words,
                        const std::vector<bool>& is_word_node);

  // Returns the node of the longest suffix of the prefix `node` followed by `byte`.
  int GetNextNode(int node, uint8_t byte) const;

  const VocabularyIndex& vocabulary_;
  std::vector<Node> nodes_;  // Followed by a sentinel.
  // [nodes] The SubstringIds of the token prefixes that would extend the node to a word.
  CsrLists completions_;
  std::vector<BitmaskWord> allowed_tokens_;
  int max_word_bytes_ = 0;
};

// One sequence's position in a BadWordAutomaton.
class BadWordMatcher {
 public:
  // An upper bound of CountHeapBytes().
  static int64_t EstimateHeapBytes(std::span<const std::string> words);

  // A match may begin in `prompt`. `automaton` must outlive the matcher.
  BadWordMatcher(const BadWordAutomaton& automaton, std::span<const TokenId> prompt);

  void AppendToken(TokenId token);

  // True if some token would complete a word that has begun.
  bool HasCompletions() const {
    return FindNodeWithCompletions(node_) != BadWordAutomaton::kRootNode;
  }

  // Erases from `bitmask` the tokens that would complete a partially matched word.
  void EraseCompletions(std::span<BitmaskWord> bitmask) const;

  int64_t CountHeapBytes() const { return is_boundary_.capacity() / 8; }

 private:
  // Returns the first node from `node` along the suffix links that has completions and starts at a
  // boundary, or else the root.
  int FindNodeWithCompletions(int node) const;

  const BadWordAutomaton* automaton_;
  int node_ = BadWordAutomaton::kRootNode;
  size_t num_bytes_ = 0;
  // Whether a token or word boundary precedes each of the latest bytes. A ring buffer whose size is
  // a power of 2.
  std::vector<bool> is_boundary_;
};

}  // namespace caravan
