#include "model/tokenizer/ascii_matchers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "absl/strings/match.h"

namespace caravan::tokenizer {
namespace {

enum class CharacterClass : uint8_t { kLetter, kSymbol, kSpace, kDigit, kNonAscii, kEndOfText };

constexpr auto kByteToClass = [] {
  std::array<CharacterClass, 256> classes{};
  for (int byte = 0; byte < 256; ++byte) {
    classes[byte] = byte < 0x80 ? CharacterClass::kSymbol : CharacterClass::kNonAscii;
    if ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') classes[byte] = CharacterClass::kLetter;
    if (byte >= '0' && byte <= '9') classes[byte] = CharacterClass::kDigit;
    if (byte == ' ' || (byte >= '\t' && byte <= '\r')) classes[byte] = CharacterClass::kSpace;
  }
  return classes;
}();

CharacterClass ClassifyByte(absl::string_view text, size_t offset) {
  return offset < text.size() ? kByteToClass[static_cast<uint8_t>(text[offset])]
                              : CharacterClass::kEndOfText;
}

// Returns the number of leading ASCII letters in the 8 bytes at `text`, using branchless SWAR.
size_t CountLeadingLetters(const char* text) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t bytes;
  std::memcpy(&bytes, text, sizeof(bytes));
  const uint64_t lowercase = (bytes | 0x20 * kOnes) & 0x7f * kOnes;
  // Bit 7 of each byte is set if the byte is ASCII and its lowercase form is in ['a', 'z'].
  const uint64_t letter_mask =
      ~bytes & (lowercase + (0x80 - 'a') * kOnes) & ~(lowercase + (0x7f - 'z') * kOnes);
  return std::countr_zero(~letter_mask & 0x80 * kOnes) / 8;
}

// Returns the end offset of the run of one character class that starts at `offset`, or 0 if the run
// may continue with a non-ASCII character.
inline size_t FindRunEnd(absl::string_view text, size_t offset) {
  const CharacterClass character_class = ClassifyByte(text, offset);
  if (character_class == CharacterClass::kNonAscii) return 0;
  if (character_class == CharacterClass::kLetter && offset + 8 < text.size()) {
    offset += CountLeadingLetters(&text[offset + 1]);
  }
  while (ClassifyByte(text, ++offset) == character_class) {
  }
  return ClassifyByte(text, offset) == CharacterClass::kNonAscii ? 0 : offset;
}

size_t MatchContraction(absl::string_view text, bool ignore_case) {
  for (const absl::string_view contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (ignore_case ? absl::StartsWithIgnoreCase(text, contraction)
                    : absl::StartsWith(text, contraction)) {
      return contraction.size();
    }
  }
  return 0;
}

// Matches \s+(?!\S)|\s+, given that `text` starts with `num_spaces` whitespace characters.
size_t MatchWhitespace(absl::string_view text, size_t num_spaces) {
  return num_spaces > 1 && num_spaces < text.size() ? num_spaces - 1 : num_spaces;
}

size_t MatchGpt2(absl::string_view text) {
  if (const size_t length = text[0] == '\'' ? MatchContraction(text, false) : 0) return length;
  const size_t start = text[0] == ' ' ? 1 : 0;
  const CharacterClass character_class = ClassifyByte(text, start);
  if (character_class != CharacterClass::kSpace && character_class != CharacterClass::kEndOfText) {
    return FindRunEnd(text, start);
  }
  return MatchWhitespace(text, FindRunEnd(text, 0));
}

template <size_t kMaxDigits>
size_t MatchLlama3(absl::string_view text) {
  constexpr absl::string_view kNewlines = "\r\n";
  if (const size_t length = text[0] == '\'' ? MatchContraction(text, true) : 0) return length;
  const CharacterClass first_class = ClassifyByte(text, 0);
  if (first_class == CharacterClass::kLetter || first_class == CharacterClass::kNonAscii) {
    return FindRunEnd(text, 0);
  }
  if (first_class == CharacterClass::kDigit) return FindRunEnd(text.substr(0, kMaxDigits), 0);
  const CharacterClass second_class = ClassifyByte(text, 1);
  if (second_class == CharacterClass::kLetter && text[0] != '\r' && text[0] != '\n') {
    return FindRunEnd(text, 1);
  }

  if (first_class == CharacterClass::kSymbol ||
      (text[0] == ' ' && second_class == CharacterClass::kSymbol)) {
    const size_t end = FindRunEnd(text, first_class == CharacterClass::kSymbol ? 0 : 1);
    return end == 0 ? 0 : std::min(text.size(), text.find_first_not_of(kNewlines, end));
  }
  const size_t num_spaces = FindRunEnd(text, 0);
  const size_t last_newline = text.substr(0, num_spaces).find_last_of(kNewlines);
  return last_newline == absl::string_view::npos ? MatchWhitespace(text, num_spaces)
                                                 : last_newline + 1;
}

size_t MatchDigit(absl::string_view text) {
  if (ClassifyByte(text, 0) == CharacterClass::kDigit) return 1;
  size_t end = 0;
  while (ClassifyByte(text, end) < CharacterClass::kDigit) ++end;
  return ClassifyByte(text, end) == CharacterClass::kNonAscii ? 0 : end;
}

}  // namespace

AsciiMatcher FindAsciiMatcher(absl::string_view pattern) {
  if (pattern == kGpt2Pattern) return MatchGpt2;
  if (pattern == kDigitPattern) return MatchDigit;
  if (pattern == kLlama3Pattern) return MatchLlama3<3>;
  return pattern == kQwenPattern ? MatchLlama3<1> : nullptr;
}

}  // namespace caravan::tokenizer
