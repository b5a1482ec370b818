#include "server/chat/template/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/utf8.h"
#include "server/chat/template/unicode.h"

namespace caravan::jinja {
namespace {

absl::string_view StripLeadingWhitespace(absl::string_view text) {
  return text.substr(CountLeadingWhitespaceBytes(text));
}

// Removes the digits of a numeric escape from `text`, and returns their value.
char32_t ConsumeCodePoint(absl::string_view& text, size_t min_digits, size_t max_digits, int base) {
  const absl::string_view digits = text.substr(0, max_digits);
  uint32_t code_point = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code_point, base);
  const size_t num_digits = end - digits.begin();
  const bool is_surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
  if (error != std::errc() || num_digits < min_digits || code_point > 0x10ffff || is_surrogate) {
    ThrowError("the escape sequence with the digits '%s' is not a Unicode scalar value", digits);
  }
  text.remove_prefix(num_digits);
  return code_point;
}

// Decodes Python's escape sequences. `text` does not end with an unpaired backslash.
std::string UnescapeString(absl::string_view text) {
  constexpr absl::string_view kEscapeLetters = "abfnrtv\\'\"";
  constexpr absl::string_view kEscapeValues = "\a\b\f\n\r\t\v\\'\"";
  std::string result;
  while (!text.empty()) {
    const char character = text.front();
    text.remove_prefix(1);
    if (character != '\\') {
      result += character;
    } else if (const size_t index = kEscapeLetters.find(text.front());
               index < kEscapeLetters.size()) {
      result += kEscapeValues[index];
      text.remove_prefix(1);
    } else if (absl::StrContains("xuU", text.front())) {
      const size_t num_digits = text.front() == 'x' ? 2 : (text.front() == 'u' ? 4 : 8);
      text.remove_prefix(1);
      result += EncodeCodePoint(ConsumeCodePoint(text, num_digits, num_digits, /*base=*/16));
    } else if (text.front() >= '0' && text.front() <= '7') {
      result += EncodeCodePoint(ConsumeCodePoint(text, 1, 3, /*base=*/8));
    } else if (text.front() == 'N' || GetFirstCharacter(text).size() > 1) {
      ThrowError("the escape sequence \\%s is not supported", GetFirstCharacter(text));
    } else if (!absl::ConsumePrefix(&text, "\n")) {
      result += '\\';
    }
  }
  return result;
}

class Lexer {
 public:
  Lexer(Sandbox& sandbox, absl::string_view source)
      : sandbox_(sandbox), source_(source), remainder_(source), tokens_(sandbox) {}

  std::span<const Token> LexTokens() {
    sandbox_.set_line(1);
    while (!remainder_.empty()) {
      LexText(FindTagStart());
      if (remainder_.empty()) break;
      if (const auto raw_tag_bytes = MatchKeywordTag(remainder_, "raw")) {
        LexRawBlock(*raw_tag_bytes);
      } else if (remainder_[1] == '#') {
        SkipComment();
      } else {
        LexTag(/*is_block=*/remainder_[1] == '%');
      }
    }
    AddToken(TokenKind::kEnd, 0);
    return tokens_.span();
  }

 private:
  void SkipBytes(size_t num_bytes) {
    sandbox_.set_line(sandbox_.line() + std::ranges::count(remainder_.substr(0, num_bytes), '\n'));
    remainder_.remove_prefix(num_bytes);
  }

  void AddToken(TokenKind kind, size_t num_bytes, const Value& value = {}) {
    tokens_.Append({kind, sandbox_.line(), remainder_.substr(0, num_bytes), value});
    SkipBytes(num_bytes);
  }

  size_t FindTagStart() const {
    size_t offset = remainder_.find('{');
    for (; offset < remainder_.size() - 1; offset = remainder_.find('{', offset + 1)) {
      if (absl::StrContains("{%#", remainder_[offset + 1])) return offset;
    }
    return remainder_.size();
  }

  static bool HasWhitespaceControl(absl::string_view tag) {
    return tag.size() > 2 && (tag[2] == '-' || tag[2] == '+');
  }

  // Returns the length of `{% keyword %}` at the start of `text`.
  static std::optional<size_t> MatchKeywordTag(absl::string_view text, absl::string_view keyword) {
    if (!absl::StartsWith(text, "{%")) return std::nullopt;
    absl::string_view rest =
        StripLeadingWhitespace(text.substr(HasWhitespaceControl(text) ? 3 : 2));
    if (!absl::ConsumePrefix(&rest, keyword)) return std::nullopt;
    rest = StripLeadingWhitespace(rest);
    if (!absl::ConsumePrefix(&rest, "-")) absl::ConsumePrefix(&rest, "+");
    if (!absl::ConsumePrefix(&rest, "%}")) return std::nullopt;
    return text.size() - rest.size();
  }

  // Consumes `num_bytes` of text, and strips the whitespace that the next tag removes.
  void LexText(size_t num_bytes) {
    absl::string_view text = remainder_.substr(0, num_bytes);
    const absl::string_view tag = remainder_.substr(num_bytes);
    if (HasWhitespaceControl(tag)) {
      if (tag[2] == '-') text.remove_suffix(CountTrailingWhitespaceBytes(text));
    } else if (!tag.empty() && tag[1] != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line =
          line_start > 0 || text.data() == source_.data() || *(text.data() - 1) == '\n';
      if (starts_line && StripLeadingWhitespace(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (text.empty()) return SkipBytes(num_bytes);
    AddToken(TokenKind::kText, num_bytes, Value::FromText(Text::FromView(sandbox_, text)));
  }

  // `marker` is the character before the closing delimiter that was just consumed.
  void SkipWhitespaceAfterTag(char marker, bool trims_newline) {
    if (marker == '-') {
      SkipBytes(CountLeadingWhitespaceBytes(remainder_));
    } else if (marker != '+' && trims_newline && absl::StartsWith(remainder_, "\n")) {
      SkipBytes(1);
    }
  }

  void SkipTag(size_t num_bytes, bool trims_newline) {
    const char marker = num_bytes > 2 ? remainder_[num_bytes - 3] : '\0';
    SkipBytes(num_bytes);
    SkipWhitespaceAfterTag(marker, trims_newline);
  }

  void SkipComment() {
    SkipBytes(HasWhitespaceControl(remainder_) ? 3 : 2);
    const size_t end = remainder_.find("#}");
    if (end == absl::string_view::npos) ThrowError("a comment has no closing #}");
    SkipTag(end + 2, /*trims_newline=*/true);
  }

  void LexRawBlock(size_t opening_tag_bytes) {
    SkipTag(opening_tag_bytes, /*trims_newline=*/false);
    for (size_t offset = 0; offset < remainder_.size(); ++offset) {
      if (const auto closing_tag_bytes = MatchKeywordTag(remainder_.substr(offset), "endraw")) {
        LexText(offset);
        return SkipTag(*closing_tag_bytes, /*trims_newline=*/true);
      }
    }
    ThrowError("a raw block has no endraw");
  }

  void LexTag(bool is_block) {
    AddToken(is_block ? TokenKind::kBlockBegin : TokenKind::kOutputBegin,
             HasWhitespaceControl(remainder_) ? 3 : 2);
    const absl::string_view delimiter = is_block ? "%}" : "}}";
    int num_open_braces = 0;
    while (true) {
      SkipBytes(CountLeadingWhitespaceBytes(remainder_));
      if (remainder_.empty()) ThrowError("a tag has no closing %s", delimiter);
      const char first = remainder_.front();
      const size_t marker_bytes = first == '-' || (is_block && first == '+') ? 1 : 0;
      if (num_open_braces == 0 && absl::StartsWith(remainder_.substr(marker_bytes), delimiter)) {
        AddToken(is_block ? TokenKind::kBlockEnd : TokenKind::kOutputEnd, marker_bytes + 2);
        return SkipWhitespaceAfterTag(first, /*trims_newline=*/is_block);
      }
      if (first == '{' || first == '}') num_open_braces += first == '{' ? 1 : -1;
      if (absl::ascii_isdigit(first)) {
        LexNumber();
      } else if (first == '"' || first == '\'') {
        LexString();
      } else {
        LexNameOrOperator();
      }
    }
  }

  void LexNameOrOperator() {
    size_t size = 0;
    while (size < remainder_.size()) {
      const absl::string_view character = GetFirstCharacter(remainder_.substr(size));
      if (character != "_" && !IsLetterOrNumber(character)) break;
      size += character.size();
    }
    if (size > 0) return AddToken(TokenKind::kName, size);
    for (const absl::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (absl::StartsWith(remainder_, symbol)) return AddToken(TokenKind::kOperator, 2);
    }
    if (!absl::StrContains("+-*/%~[](){}<>=.:|,", remainder_.front())) {
      ThrowError("the character '%s' is not valid in a tag", GetFirstCharacter(remainder_));
    }
    AddToken(TokenKind::kOperator, 1);
  }

  void LexString() {
    size_t end = 1;
    while (end < remainder_.size() && remainder_[end] != remainder_.front()) {
      end += remainder_[end] == '\\' ? 2 : 1;
    }
    if (end >= remainder_.size()) ThrowError("a string has no closing %c", remainder_.front());
    const Text text = Text::FromCopy(sandbox_, UnescapeString(remainder_.substr(1, end - 1)));
    AddToken(TokenKind::kLiteral, end + 1, Value::FromText(text));
  }

  // Returns the end of the digits and underscores that start at `offset`.
  size_t SkipDigits(size_t offset, absl::string_view digits = "0123456789_") const {
    return std::min(remainder_.find_first_not_of(digits, offset), remainder_.size());
  }

  bool HasCharacterAt(size_t offset, absl::string_view characters) const {
    return offset < remainder_.size() && absl::StrContains(characters, remainder_[offset]);
  }

  void LexNumber() {
    constexpr absl::string_view kDigits = "0123456789";
    if (remainder_.front() == '0' && HasCharacterAt(1, "bBoOxX")) {
      const int base = HasCharacterAt(1, "bB") ? 2 : (HasCharacterAt(1, "oO") ? 8 : 16);
      return AddInteger(2, SkipDigits(2, "0123456789abcdefABCDEF_"), base);
    }
    const size_t integer_end = SkipDigits(0);
    size_t end = integer_end;
    // In `a.0.1`, the numbers are indices.
    if (*(remainder_.data() - 1) != '.') {
      if (HasCharacterAt(end, ".") && HasCharacterAt(end + 1, kDigits)) end = SkipDigits(end + 1);
      const size_t exponent_start = end + (HasCharacterAt(end + 1, "+-") ? 2 : 1);
      if (HasCharacterAt(end, "eE") && HasCharacterAt(exponent_start, kDigits)) {
        end = SkipDigits(exponent_start);
      }
    }
    if (end == integer_end) return AddInteger(0, end, /*base=*/10);
    const std::string numeral = absl::StrReplaceAll(remainder_.substr(0, end), {{"_", ""}});
    double number = 0;
    if (!absl::SimpleAtod(numeral, &number)) ThrowError("%s is not a number", numeral);
    AddToken(TokenKind::kLiteral, end, Value::FromFloat(number));
  }

  void AddInteger(size_t start, size_t end, int base) {
    const std::string digits =
        absl::StrReplaceAll(remainder_.substr(start, end - start), {{"_", ""}});
    uint64_t integer = 0;
    const char* const digits_end = digits.data() + digits.size();
    const auto [parsed_end, error] = std::from_chars(digits.data(), digits_end, integer, base);
    if (error != std::errc() || parsed_end != digits_end) {
      ThrowError("%s is not a 64-bit integer", remainder_.substr(0, end));
    }
    AddToken(TokenKind::kLiteral, end, Value::FromInt(integer));
  }

  Sandbox& sandbox_;
  const absl::string_view source_;
  absl::string_view remainder_;
  ArenaVector<Token> tokens_;
};

}  // namespace

std::span<const Token> TokenizeSource(Sandbox& sandbox, absl::string_view source) {
  // Like Jinja2, this normalizes line endings and removes one final line break.
  const std::string normalized = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  const Text copy = Text::FromCopy(sandbox, absl::StripSuffix(normalized, "\n"));
  return Lexer(sandbox, copy.view()).LexTokens();
}

}  // namespace caravan::jinja
