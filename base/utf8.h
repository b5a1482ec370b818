#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace caravan {

// These functions do not use utf8proc: it has no incremental decoder, and the tokenizer's inner
// loops need inlined calls. A "character" is the encoding of one code point.

inline constexpr absl::string_view kUtf8ByteOrderMark = "\uFEFF";
inline constexpr absl::string_view kReplacementCharacter = "\uFFFD";

// Returns the length of the longest prefix of `bytes` that is valid UTF-8.
size_t CountValidUtf8Bytes(absl::string_view bytes);

inline bool IsValidUtf8(absl::string_view bytes) {
  return CountValidUtf8Bytes(bytes) == bytes.size();
}

// INVALID_ARGUMENT unless `text` is valid UTF-8. The message starts with `name`, and gives the
// 1-based position and the value of the first invalid byte.
absl::Status CheckUtf8(absl::string_view name, absl::string_view text);

// Returns the length in bytes of the character that starts with `lead_byte`.
inline int GetUtf8CharacterLength(uint8_t lead_byte) {
  return std::max(1, std::countl_one(lead_byte));
}

// The next three functions require valid, non-empty UTF-8.
inline absl::string_view GetFirstCharacter(absl::string_view text) {
  return text.substr(0, GetUtf8CharacterLength(text.front()));
}

absl::string_view GetLastCharacter(absl::string_view text);

inline char32_t DecodeCodePoint(absl::string_view character) {
  const uint8_t lead_byte = character.front();
  char32_t code_point = lead_byte & (0x7f >> std::countl_one(lead_byte));
  for (const char byte : character.substr(1)) code_point = code_point << 6 | (byte & 0x3f);
  return code_point;
}

// Incrementally converts a byte stream to valid UTF-8. Each maximal subpart of an ill-formed
// sequence becomes one U+FFFD, as the Unicode standard recommends.
class Utf8Sanitizer {
 public:
  // Appends every completed character to `output`, and buffers an incomplete final one.
  void Append(absl::string_view bytes, std::string& output);

  // Appends U+FFFD if an incomplete character is buffered.
  void Flush(std::string& output);

 private:
  std::string pending_bytes_;  // At most 3.
};

}  // namespace caravan
