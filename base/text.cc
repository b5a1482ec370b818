#include "base/text.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/utf8.h"

namespace caravan {
namespace {

// The Unicode general categories Cc, Zl and Zp.
bool IsControlOrLineSeparator(char32_t code_point) {
  return code_point < 0x20 || (code_point >= 0x7f && code_point <= 0x9f) || code_point == 0x2028 ||
         code_point == 0x2029;
}

}  // namespace

std::vector<NumberedLine> SplitNonBlankLines(absl::string_view text) {
  const char delimiter = text.find('\n') == absl::string_view::npos ? '\r' : '\n';
  std::vector<NumberedLine> lines;
  for (int line_number = 0; absl::string_view line : absl::StrSplit(text, delimiter)) {
    ++line_number;
    // In concatenated files, any line can start with a byte-order mark.
    line = absl::StripTrailingAsciiWhitespace(absl::StripPrefix(line, kUtf8ByteOrderMark));
    if (!line.empty()) lines.push_back({line_number, line});
  }
  return lines;
}

std::string EscapeControlCharacters(absl::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    absl::string_view character = text.substr(0, GetUtf8CharacterLength(text.front()));
    const bool is_valid = IsValidUtf8(character);
    if (!is_valid) character = text.substr(0, 1);
    const bool needs_escape = !is_valid || IsControlOrLineSeparator(DecodeCodePoint(character));
    escaped += needs_escape ? absl::CHexEscape(character) : std::string(character);
    text.remove_prefix(character.size());
  }
  return escaped;
}

}  // namespace caravan
