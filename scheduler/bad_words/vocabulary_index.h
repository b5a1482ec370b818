#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "kernels/token_bitmask.h"
#include "scheduler/bad_words/csr_lists.h"

namespace caravan {

struct VocabularyToken {
  std::string bytes;  // In the middle of a text. May be empty or incomplete UTF-8.
  bool is_special = false;
};

// Returns, for each byte of `text`, whether a word boundary precedes it. Every offset is a boundary
// unless it is inside a character, or between two characters that are letters, marks or digits.
std::vector<bool> FindWordBoundaries(absl::string_view text);

// Finds a model's tokens by their substrings. It indexes the substrings that start and end at a
// word boundary or at an end of the token, and only the whole text of a special token. Immutable,
// and therefore thread-safe.
class VocabularyIndex {
 public:
  using SubstringId = int;

  // `tokens` has one element for each of the model's logits.
  explicit VocabularyIndex(std::span<const VocabularyToken> tokens);
  VocabularyIndex(const VocabularyIndex&) = delete;
  VocabularyIndex& operator=(const VocabularyIndex&) = delete;

  int vocab_size() const { return static_cast<int>(token_offsets_.size()) - 1; }
  int max_token_bytes() const { return max_token_bytes_; }
  int num_substrings() const { return static_cast<int>(substring_ids_.size()); }

  absl::string_view GetTokenBytes(TokenId token) const {
    return {bytes_.data() + token_offsets_[token],
            static_cast<size_t>(token_offsets_[token + 1] - token_offsets_[token])};
  }

  // In ascending order.
  std::span<const TokenId> special_tokens() const { return special_tokens_; }

  // True if a word boundary precedes byte `offset` of the token. Always true at offset 0.
  bool IsWordBoundary(TokenId token, int offset) const {
    return is_word_boundary_[token_offsets_[token] + offset];
  }

  // Returns nullopt unless a token starts with `prefix`.
  std::optional<SubstringId> FindPrefix(absl::string_view prefix) const;

  // Takes time proportional to the number of tokens or to the size of `bitmask`, whichever is less.
  void EraseTokensWithPrefix(SubstringId prefix, std::span<BitmaskWord> bitmask) const;

  void EraseTokensContaining(absl::string_view substring, std::span<BitmaskWord> bitmask) const;

 private:
  void IndexSubstrings(std::span<const VocabularyToken> tokens);
  void BuildPrefixBitmasks();
  bool UsesBitmask(SubstringId prefix) const;

  std::string bytes_;                   // All tokens' bytes, concatenated.
  std::vector<bool> is_word_boundary_;  // [bytes_.size()]
  std::vector<int> token_offsets_;      // [vocab_size + 1] In bytes_.
  int max_token_bytes_ = 0;
  std::vector<TokenId> special_tokens_;

  absl::flat_hash_map<absl::string_view, SubstringId> substring_ids_;  // The keys are in bytes_.
  // [num_substrings] The tokens that have the substring at offset 0, and at a later offset.
  CsrLists tokens_by_prefix_;
  CsrLists tokens_by_infix_;
  // The long lists of tokens_by_prefix_, such as that of a space.
  absl::flat_hash_map<SubstringId, std::vector<BitmaskWord>> bitmasks_by_prefix_;
};

}  // namespace caravan
