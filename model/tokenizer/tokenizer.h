#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/byte_range.h"
#include "base/ids.h"
#include "model/tokenizer/tokenizer_files.h"

namespace caravan {

namespace tokenizer {
struct Pipeline;
}  // namespace tokenizer

// The BPE tokenizer that AutoTokenizer.from_pretrained of transformers 5 builds from a model
// directory. Immutable, and therefore thread-safe.
class Tokenizer {
 public:
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(
      const std::filesystem::path& model_directory);

  // Like Load, for files in memory. Each error starts with the name of a file.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Create(TokenizerFiles files);

  ~Tokenizer();

  // `add_special_tokens` applies the post-processor, which typically prepends a BOS token. Invalid
  // UTF-8 in `text` is INVALID_ARGUMENT.
  absl::StatusOr<std::vector<TokenId>> Encode(absl::string_view text,
                                              bool add_special_tokens) const;

  // Applies the post-processor to a text that was encoded without `add_special_tokens`.
  std::vector<TokenId> AddSpecialTokens(std::vector<TokenId> token_ids) const;

  // Like Encode without the post-processor, except that a special token, or one of `marker_ids`, is
  // encoded as ordinary text if it overlaps one of `untrusted_ranges`. The ranges are sorted,
  // disjoint, and consist of whole characters.
  absl::StatusOr<std::vector<TokenId>> EncodeWithUntrustedRanges(
      absl::string_view text, std::span<const ByteRange> untrusted_ranges,
      std::span<const TokenId> marker_ids) const;

  // Bounds the peak memory of encoding `text`, with two copies of the result.
  static int64_t EstimateEncodingBytes(absl::string_view text);

  // The result is always valid UTF-8. Ids outside the vocabulary are skipped.
  std::string Decode(std::span<const TokenId> token_ids, bool skip_special_tokens) const;

  // Returns the bytes that `token_id` appends in the middle of a text, which may be a partial UTF-8
  // character. Empty if `token_id` is unassigned or is a skipped special token.
  std::string DecodeTokenBytes(TokenId token_id, bool skip_special_tokens) const;

  // One more than the largest id. Added tokens can make it exceed the model's vocabulary size.
  int vocab_size() const;

  // The id of the tokenizer's eos_token, which may differ from the ids in config.json.
  std::optional<TokenId> eos_token_id() const;

  // Maps each name, such as "bos_token", to the token's text.
  const std::map<std::string, std::string>& named_tokens() const;

  // Returns the text of each added token that is not marked special.
  std::map<TokenId, std::string> ListNonSpecialAddedTokens() const;

  // The files as they were at load time.
  const TokenizerFiles& files() const { return files_; }

 private:
  friend class StreamDecoder;

  Tokenizer(TokenizerFiles files, std::unique_ptr<const tokenizer::Pipeline> pipeline);

  TokenizerFiles files_;
  std::unique_ptr<const tokenizer::Pipeline> pipeline_;
};

}  // namespace caravan
