#include "scheduler/constraints/pattern_scanner.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/utf8.h"
#include "scheduler/constraints/grammar_builder.h"

namespace caravan {
namespace {

// ECMAScript's definitions of \d, \w and \s.
std::optional<CharacterSet> FindShorthandClass(char letter) {
  switch (letter) {
    case 'd':
      return CharacterSet{{'0', '9'}};
    case 'w':
      return CharacterSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    case 's':
      return CharacterSet{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
                          {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                          {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    default:
      return std::nullopt;
  }
}

}  // namespace

std::string EncodeCodePoint(char32_t code_point) {
  std::string bytes(4, '\0');
  bytes.resize(utf8proc_encode_char(code_point, reinterpret_cast<uint8_t*>(bytes.data())));
  return bytes;
}

bool PatternScanner::StartsWith(absl::string_view prefix) const {
  return absl::StartsWith(remaining_text_, prefix);
}

bool PatternScanner::ConsumePrefix(absl::string_view prefix) {
  return absl::ConsumePrefix(&remaining_text_, prefix);
}

absl::Status PatternScanner::CreateError(absl::string_view message) const {
  const absl::string_view scanned_text = text_.substr(0, text_.size() - remaining_text_.size());
  const absl::string_view line = scanned_text.substr(scanned_text.rfind('\n') + 1);
  const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  return InvalidArgument("%s (line %d, column %d)", message,
                         std::ranges::count(scanned_text, '\n') + 1,
                         std::ranges::count_if(line, starts_character) + 1);
}

absl::StatusOr<char32_t> PatternScanner::ScanHexDigits(size_t num_digits) {
  const absl::string_view digits = remaining_text_.substr(0, num_digits);
  uint32_t code_point = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code_point, 16);
  if (error != std::errc() || end != digits.begin() + num_digits || code_point > kMaxCodePoint) {
    return CreateError(
        absl::StrFormat("expected a code point of %d hexadecimal digits", num_digits));
  }
  SkipBytes(num_digits);
  return code_point;
}

// Combines a surrogate pair.
absl::StatusOr<char32_t> PatternScanner::ScanUnicodeEscape() {
  ASSIGN_OR_RETURN(const char32_t high, ScanHexDigits(4));
  if (high < 0xD800 || high > 0xDBFF || !ConsumePrefix("\\u")) return high;
  ASSIGN_OR_RETURN(const char32_t low, ScanHexDigits(4));
  if (low < 0xDC00 || low > 0xDFFF) return CreateError("expected a low surrogate");
  return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

absl::StatusOr<char32_t> PatternScanner::ScanCodePoint() {
  const bool is_escape = ConsumePrefix("\\");
  if (is_at_end()) return CreateError("expected a character, but the text ends");
  const absl::string_view character = GetFirstCharacter(remaining_text_);
  SkipBytes(character.size());
  if (!is_escape || !absl::ascii_isalnum(character.front())) return DecodeCodePoint(character);

  constexpr absl::string_view kControlLetters = "tnvfr";  // U+0009 to U+000D.
  if (const size_t index = kControlLetters.find(character); index != absl::string_view::npos) {
    return '\t' + index;
  }
  if (character == "0" && (is_at_end() || !absl::ascii_isdigit(remaining_text_.front()))) return 0;
  if (character == "x") return ScanHexDigits(2);
  if (character == "u") return ScanUnicodeEscape();
  if (character == "U") return ScanHexDigits(8);
  return CreateError(absl::StrCat("the escape \\", character, " is not supported"));
}

absl::StatusOr<CharacterSet> PatternScanner::ScanCharacters() {
  if (StartsWith("\\") && remaining_text_.size() > 1) {
    const char letter = remaining_text_[1];
    if (const auto characters = FindShorthandClass(absl::ascii_tolower(letter))) {
      SkipBytes(2);
      return absl::ascii_isupper(letter) ? characters->ComputeComplement() : *characters;
    }
  }
  ASSIGN_OR_RETURN(const char32_t code_point, ScanCodePoint());
  return CharacterSet{{code_point, code_point}};
}

absl::StatusOr<CharacterSet> PatternScanner::ScanCharacterClass() {
  const bool is_negated = ConsumePrefix("^");
  std::vector<CharacterSet::Range> ranges;
  while (!ConsumePrefix("]")) {
    if (is_at_end()) return CreateError("expected \"]\"");
    if (StartsWith("[:")) return CreateError("a POSIX class is not supported");
    ASSIGN_OR_RETURN(const CharacterSet characters, ScanCharacters());
    ranges.append_range(characters.ranges());
    if (characters.CountCodePoints() > 1 || StartsWith("-]") || !ConsumePrefix("-")) continue;
    ASSIGN_OR_RETURN(ranges.back().last, ScanCodePoint());
    if (ranges.back().first > ranges.back().last) {
      return CreateError("a character range ends before its start");
    }
  }
  const CharacterSet characters(std::move(ranges));
  return is_negated ? characters.ComputeComplement() : characters;
}

absl::StatusOr<int> PatternScanner::ParseCount(absl::string_view digits, int default_count) const {
  if (absl::StripAsciiWhitespace(digits).empty()) return default_count;
  int count = 0;
  if (absl::SimpleAtoi(digits, &count) && count <= GrammarBuilder::kMaxMatchLength) return count;
  return CreateError(absl::StrFormat("the repetition count is %s, but must be from 0 to %d",
                                     digits.substr(0, 32), GrammarBuilder::kMaxMatchLength));
}

absl::StatusOr<std::optional<RepeatCounts>> PatternScanner::ScanQuantifier() {
  if (ConsumePrefix("*")) return RepeatCounts{0, kUnboundedCount};
  if (ConsumePrefix("+")) return RepeatCounts{1, kUnboundedCount};
  if (ConsumePrefix("?")) return RepeatCounts{0, 1};
  if (!StartsWith("{")) return std::nullopt;
  const size_t end = remaining_text_.find_first_not_of("0123456789, ", 1);
  if (end == absl::string_view::npos || remaining_text_[end] != '}') return std::nullopt;
  const absl::string_view counts = remaining_text_.substr(1, end - 1);
  if (std::ranges::none_of(counts, absl::ascii_isdigit)) return std::nullopt;

  const size_t comma = counts.find(',');
  ASSIGN_OR_RETURN(const int min_count, ParseCount(counts.substr(0, comma), 0));
  // Without a comma, both counts are the whole of `counts`.
  ASSIGN_OR_RETURN(const int max_count, ParseCount(counts.substr(comma + 1), kUnboundedCount));
  if (min_count > max_count) {
    return CreateError(
        absl::StrFormat("the minimum count %d exceeds the maximum %d", min_count, max_count));
  }
  SkipBytes(end + 1);
  return RepeatCounts{min_count, max_count};
}

}  // namespace caravan
