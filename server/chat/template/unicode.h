#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "server/chat/template/text.h"

// Python's character classes and case conversions. A `character` is the UTF-8 of one code point.

namespace caravan::jinja {

bool IsWhitespace(absl::string_view character);
bool IsLineBreak(absl::string_view character);
bool IsPrintable(absl::string_view character);
bool IsLetter(absl::string_view character);
bool IsDecimalDigit(absl::string_view character);
bool IsLetterOrNumber(absl::string_view character);
bool IsLowercase(absl::string_view character);
bool IsUppercase(absl::string_view character);

std::string EncodeCodePoint(char32_t code_point);

// Returns the number of bytes of whitespace at the start or the end of `text`.
size_t CountLeadingWhitespaceBytes(absl::string_view text);
size_t CountTrailingWhitespaceBytes(absl::string_view text);

enum class CaseConversion {
  kLower,
  kUpper,
  kCapitalize,
  kTitle,       // str.title: a word is a run of cased letters.
  kTitleFilter  // Jinja's filter: words are separated by whitespace, hyphens and opening brackets.
};

Text ConvertCase(Sandbox& sandbox, Text text, CaseConversion conversion);

}  // namespace caravan::jinja
