#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "model/tokenizer/added_vocabulary.h"
#include "model/tokenizer/json_file.h"
#include "model/tokenizer/token_spec.h"
#include "model/tokenizer/tokenizer_files.h"

namespace caravan::tokenizer {

// Tokens with a role, such as "eos_token". Their order determines the ids of any that are new.
class NamedTokens {
 public:
  // Keeps the position of `name` if it is already present. Empty content means no token.
  void SetToken(const std::string& name, TokenSpec spec);

  // Returns an empty string if there is no such token.
  absl::string_view GetContent(absl::string_view name) const;

  const std::vector<std::pair<std::string, TokenSpec>>& entries() const { return entries_; }

 private:
  std::vector<std::pair<std::string, TokenSpec>> entries_;
};

// The added and special tokens that the files beside tokenizer.json declare.
struct TokenDeclarations {
  // Reads `tokenizer_config`. Unless it has added_tokens_decoder, also reads
  // special_tokens_map.json and added_tokens.json. Errors start with the name of a file.
  static absl::StatusOr<TokenDeclarations> Parse(const TokenizerFiles& files,
                                                 const JsonFile& tokenizer_config,
                                                 const NamedTokens& default_tokens);

  // Adds the tokens in the order of transformers: by declared id, then named, then extra.
  // `file_tokens` are the added tokens of tokenizer.json, by declared id.
  absl::Status AddToVocabulary(const std::map<TokenId, TokenSpec>& file_tokens,
                               AddedVocabulary& vocabulary) const;

  // Returns the named tokens, followed by the extra tokens.
  std::vector<TokenSpec> ListSpecialTokens() const;

  std::map<TokenId, TokenSpec> tokens_by_id;
  bool has_added_tokens_decoder = false;  // If false, `file_tokens` override `tokens_by_id`.
  NamedTokens named_tokens;
  std::vector<TokenSpec> extra_tokens;
};

}  // namespace caravan::tokenizer
