#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "model/tokenizer/added_token_matcher.h"
#include "model/tokenizer/bpe.h"
#include "model/tokenizer/control_token_guard.h"
#include "model/tokenizer/decoder.h"
#include "model/tokenizer/normalizer.h"
#include "model/tokenizer/post_processor.h"
#include "model/tokenizer/pre_tokenizer.h"

namespace caravan::tokenizer {

// Code Llama's prompt format for a text that contains `fill_marker`: `prefix_id`, the text before
// the marker, `suffix_id`, the text after it, and `middle_id`.
struct InfillingFormat {
  std::string fill_marker;
  TokenId prefix_id;
  TokenId suffix_id;
  TokenId middle_id;
  // These replace the pipeline's stages.
  Normalizer normalizer;
  AddedTokenMatcher normalized_matcher;
};

// The stages of a tokenizer, declared in processing order.
struct Pipeline {
  // Appends the ids of `text`, which must be valid UTF-8. Does not apply the post-processor.
  absl::Status EncodeText(absl::string_view text, std::vector<TokenId>& token_ids) const;

  // Like EncodeText, but no control token is formed from bytes that `guard` does not trust.
  absl::Status EncodeGuardedText(absl::string_view text, const ControlTokenGuard& guard,
                                 std::vector<TokenId>& token_ids) const;

  // Returns an empty string if `id` is unassigned or is a skipped special token.
  absl::string_view IdToToken(TokenId id, bool skip_special_tokens) const;

  AddedTokenMatcher raw_matcher;
  Normalizer normalizer;
  AddedTokenMatcher normalized_matcher;
  PreTokenizer pre_tokenizer;
  Bpe model;
  PostProcessor post_processor;
  Decoder decoder;

  absl::flat_hash_map<TokenId, AddedToken> added_tokens;
  int vocab_size;
  std::optional<TokenId> eos_token_id;
  std::optional<InfillingFormat> infilling_format;
  std::map<std::string, std::string> named_tokens;
};

}  // namespace caravan::tokenizer
