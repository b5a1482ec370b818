#include "model/tokenizer/stream_decoder.h"

#include <utility>

#include "absl/strings/match.h"
#include "model/tokenizer/pipeline.h"

namespace caravan {
namespace {

// An incomplete character spans at most 3 tokens. A fourth shows whether it starts the text.
constexpr int kNumContextTokens = 4;

}  // namespace

StreamDecoder::StreamDecoder(const Tokenizer& tokenizer, std::span<const TokenId> prompt)
    : pipeline_(tokenizer.pipeline_.get()) {
  size_t start = prompt.size();
  for (int num_tokens = 0; start > 0 && num_tokens < kNumContextTokens;) {
    if (!pipeline_->IdToToken(prompt[--start], /*skip_special_tokens=*/true).empty()) ++num_tokens;
  }
  std::string discarded_text;
  for (const TokenId token_id : prompt.subspan(start)) Append(token_id, discarded_text);
}

void StreamDecoder::Append(TokenId token_id, std::string& text) {
  const absl::string_view token = pipeline_->IdToToken(token_id, /*skip_special_tokens=*/true);
  if (token.empty()) return;
  const tokenizer::Decoder& decoder = pipeline_->decoder;
  const size_t old_size = text.size();
  sanitizer_.Append(decoder.DecodeToken(token, std::exchange(is_first_token_, false)).bytes, text);

  if (text.size() == old_size || !std::exchange(is_first_character_, false)) return;
  if (absl::StartsWith(absl::string_view(text).substr(old_size), decoder.stripped_prefix())) {
    text.erase(old_size, decoder.stripped_prefix().size());
  }
}

void StreamDecoder::Flush(std::string& text) { sanitizer_.Flush(text); }

}  // namespace caravan
