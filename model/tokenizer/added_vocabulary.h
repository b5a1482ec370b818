#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "model/tokenizer/normalizer.h"
#include "model/tokenizer/token_spec.h"
#include "model/tokenizer/vocabulary.h"

namespace caravan::tokenizer {

struct AddedToken {
  TokenId id;
  TokenSpec spec;
  std::string pattern;  // The text that the token matches. Never empty.
  std::string decoder_input;
  bool is_special;    // True if any declaration of the token was special.
  bool is_skippable;  // Omitted from the decoded text if special tokens are skipped.
};

// Assigns ids to added tokens by the rules of Hugging Face's `tokenizers`, which ignores the ids
// that the files declare.
class AddedVocabulary {
 public:
  // Both arguments must outlive this object.
  AddedVocabulary(const Vocabulary& vocabulary, const Normalizer& normalizer)
      : vocabulary_(vocabulary), normalizer_(normalizer) {}

  // A token that already has an id keeps it and takes the new flags. Any other token gets the next
  // free id. A token with empty content is ignored.
  absl::Status AddTokens(std::span<const TokenSpec> specs);

  // Searches the added tokens, and then the model's vocabulary.
  std::optional<TokenId> FindId(absl::string_view content) const;

  // Returns nullptr unless `content` is an added token.
  const TokenSpec* FindSpec(absl::string_view content) const;

  // Returns the added tokens in order of id.
  std::vector<AddedToken> ListTokens() const;

  // One more than the largest id, including those of the model's vocabulary.
  TokenId GetIdUpperBound() const;

 private:
  TokenId GetAddedIdUpperBound() const;

  const Vocabulary& vocabulary_;
  const Normalizer& normalizer_;
  std::map<TokenId, TokenSpec> spec_by_id_;
  absl::flat_hash_map<std::string, TokenId> id_by_content_;
  // As in `tokenizers`, redeclaring a token removes no entry from these two containers.
  absl::flat_hash_set<std::string> special_contents_;
  absl::flat_hash_map<TokenId, std::string> normalized_content_by_id_;
};

}  // namespace caravan::tokenizer
