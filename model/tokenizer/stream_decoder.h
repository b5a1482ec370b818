#pragma once

#include <span>
#include <string>

#include "base/ids.h"
#include "base/utf8.h"
#include "model/tokenizer/tokenizer.h"

namespace caravan {

// An incremental detokenizer that skips special tokens. Its output is always valid UTF-8: a
// character is emitted when its last byte arrives, and invalid bytes become U+FFFD.
class StreamDecoder {
 public:
  // The output continues `prompt`: it keeps a leading space that would be stripped at the start of
  // a text, and it completes a partial character at the end of the prompt.
  // `tokenizer` must outlive the decoder; `prompt` need not.
  StreamDecoder(const Tokenizer& tokenizer, std::span<const TokenId> prompt);

  void Append(TokenId token_id, std::string& text);

  // Ends the stream. An incomplete final character becomes U+FFFD.
  void Flush(std::string& text);

 private:
  const tokenizer::Pipeline* pipeline_;
  Utf8Sanitizer sanitizer_;
  bool is_first_token_ = true;
  bool is_first_character_ = true;
};

}  // namespace caravan
