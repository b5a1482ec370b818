#pragma once

// The text of a single token, for log-probabilities.

#include <string>

#include "absl/strings/string_view.h"
#include "base/utf8.h"
#include "model/tokenizer/tokenizer.h"

namespace caravan {

// A special token has the bytes of its text.
inline std::string GetTokenBytes(const Tokenizer& tokenizer, TokenId token_id) {
  return tokenizer.DecodeTokenBytes(token_id, /*skip_special_tokens=*/false);
}

// Replaces each invalid or incomplete character with U+FFFD.
inline std::string SanitizeUtf8(absl::string_view bytes) {
  std::string text;
  Utf8Sanitizer sanitizer;
  sanitizer.Append(bytes, text);
  sanitizer.Flush(text);
  return text;
}

}  // namespace caravan
