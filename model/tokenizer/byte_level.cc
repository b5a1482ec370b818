#include "model/tokenizer/byte_level.h"

#include <array>
#include <cstdint>

#include "base/utf8.h"

namespace caravan::tokenizer {
namespace {

// Printable Latin-1 bytes map to themselves. The other 68 map to consecutive code points from
// U+0100.
constexpr auto kByteToCodePoint = [] {
  std::array<char32_t, 256> code_points{};
  char32_t next_code_point = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    code_points[byte] = is_printable ? byte : next_code_point++;
  }
  return code_points;
}();

constexpr auto kCodePointToByte = [] {
  std::array<std::optional<uint8_t>, 256 + 68> bytes{};
  for (int byte = 0; byte < 256; ++byte) bytes[kByteToCodePoint[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string BytesToUnicode(absl::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) {
    const char32_t code_point = kByteToCodePoint[byte];
    if (code_point < 0x80) {
      text += static_cast<char>(code_point);
    } else {
      text += static_cast<char>(0xc0 | code_point >> 6);
      text += static_cast<char>(0x80 | (code_point & 0x3f));
    }
  }
  return text;
}

std::optional<std::string> UnicodeToBytes(absl::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    const absl::string_view character = GetFirstCharacter(text);
    text.remove_prefix(character.size());
    const char32_t code_point = DecodeCodePoint(character);
    if (code_point >= kCodePointToByte.size() || !kCodePointToByte[code_point]) return std::nullopt;
    bytes += static_cast<char>(*kCodePointToByte[code_point]);
  }
  return bytes;
}

}  // namespace caravan::tokenizer
