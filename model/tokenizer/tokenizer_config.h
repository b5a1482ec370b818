#pragma once

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/json_node.h"
#include "model/tokenizer/token_declarations.h"
#include "model/tokenizer/tokenizer_class.h"
#include "model/tokenizer/tokenizer_files.h"

namespace caravan::tokenizer {

// The changes that the other files of a model directory make to tokenizer.json.
struct TokenizerConfig {
  // Errors start with the name of a file.
  static absl::StatusOr<TokenizerConfig> Parse(const TokenizerFiles& files,
                                               const JsonNode& tokenizer_json);

  // Replaces the components of `tokenizer_json`, an object, with those of the tokenizer class.
  void ReplaceComponents(Json& tokenizer_json) const;

  const TokenizerClass* tokenizer_class;
  Json class_components;  // Null if tokenizer.json is used unmodified.
  TokenDeclarations declarations;
  bool split_special_tokens = false;  // Encodes the text of a special token as ordinary text.
  bool fix_mistral_regex = false;
};

// Returns `pre_tokenizer` with the correction that fix_mistral_regex requests, which applies only
// to large vocabularies.
Json FixMistralPreTokenizer(Json pre_tokenizer, int vocab_size);

}  // namespace caravan::tokenizer
