#pragma once

// A tokenizer class of transformers 5 keeps only the vocabulary, the merges and the post-processor
// of tokenizer.json, and builds the other components itself. The generic class keeps the whole
// file.

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/json.h"
#include "base/json_node.h"

namespace caravan::tokenizer {

struct TokenizerClass {
  enum class PostProcessorSource { kFile, kNoTokens, kBosToken };

  absl::string_view name;

  // Returns the "normalizer", "pre_tokenizer" and "decoder" that replace those of tokenizer.json,
  // and the options of its "model". Null for the generic class.
  absl::StatusOr<Json> (*build_components)(const JsonNode& tokenizer_config) = nullptr;
  bool is_byte_level = false;

  // Maps a key such as "eos_token" to its default content, which is empty for no token.
  std::vector<std::pair<std::string, std::string>> default_tokens;
  PostProcessorSource post_processor_source = PostProcessorSource::kFile;
  bool resets_special_token_flags = false;
  bool supports_infilling = false;
};

// Selects the class as AutoTokenizer does. Errors start with the name of a file.
absl::StatusOr<const TokenizerClass*> SelectTokenizerClass(const JsonNode& tokenizer_json,
                                                           const JsonNode& tokenizer_config,
                                                           const JsonNode& model_config);

}  // namespace caravan::tokenizer
