#include "server/chat/template/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "base/utf8.h"

namespace caravan::jinja {
namespace {

utf8proc_category_t GetCategory(absl::string_view character) {
  return utf8proc_category(DecodeCodePoint(character));
}

bool IsCased(absl::string_view character) {
  return IsLowercase(character) || IsUppercase(character) ||
         GetCategory(character) == UTF8PROC_CATEGORY_LT;
}

enum class LetterCase { kLower, kUpper, kTitle };

std::string ConvertCharacter(absl::string_view character, LetterCase letter_case) {
  if (character.size() == 1) {
    return letter_case == LetterCase::kLower ? absl::AsciiStrToLower(character)
                                             : absl::AsciiStrToUpper(character);
  }
  const char32_t code_point = DecodeCodePoint(character);
  if (letter_case == LetterCase::kLower) {
    return code_point == U'İ' ? "i\u0307" : EncodeCodePoint(utf8proc_tolower(code_point));
  }
  // utf8proc has only one-to-one case mappings. A lowercase letter that expands, such as ß to SS,
  // expands likewise under case folding.
  std::array<utf8proc_int32_t, 4> folded{};
  const int num_folded =
      utf8proc_decompose_char(code_point, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  if (num_folded <= 1 || !IsLowercase(character)) {
    return EncodeCodePoint(letter_case == LetterCase::kUpper ? utf8proc_toupper(code_point)
                                                             : utf8proc_totitle(code_point));
  }
  std::string result;
  for (int i = 0; i < num_folded; ++i) {
    const bool is_uppercase = i == 0 || letter_case == LetterCase::kUpper;
    result += EncodeCodePoint(is_uppercase ? utf8proc_toupper(folded[i]) : folded[i]);
  }
  return result;
}

// `previous` is the preceding character, or empty at the start of the text.
LetterCase SelectLetterCase(CaseConversion conversion, absl::string_view previous) {
  switch (conversion) {
    case CaseConversion::kLower:
      return LetterCase::kLower;
    case CaseConversion::kUpper:
      return LetterCase::kUpper;
    case CaseConversion::kCapitalize:
      return previous.empty() ? LetterCase::kTitle : LetterCase::kLower;
    case CaseConversion::kTitle:
      return previous.empty() || !IsCased(previous) ? LetterCase::kTitle : LetterCase::kLower;
    case CaseConversion::kTitleFilter:
      break;
  }
  const bool starts_word =
      previous.empty() || IsWhitespace(previous) || previous.find_first_of("-({[<") == 0;
  return starts_word ? LetterCase::kUpper : LetterCase::kLower;
}

}  // namespace

bool IsWhitespace(absl::string_view character) {
  const char32_t code_point = DecodeCodePoint(character);
  if (code_point < 0x80) {
    return (code_point >= '\t' && code_point <= '\r') || (code_point >= 0x1c && code_point <= ' ');
  }
  return IsLineBreak(character) || GetCategory(character) == UTF8PROC_CATEGORY_ZS;
}

bool IsLineBreak(absl::string_view character) {
  constexpr std::u32string_view kLineBreaks = U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029";
  return kLineBreaks.contains(DecodeCodePoint(character));
}

bool IsPrintable(absl::string_view character) {
  if (character.size() == 1) return absl::ascii_isprint(character.front());
  // The separator and control categories are the last ones, except that "unassigned" is first.
  const utf8proc_category_t category = GetCategory(character);
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

bool IsLetter(absl::string_view character) {
  const utf8proc_category_t category = GetCategory(character);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
}

bool IsDecimalDigit(absl::string_view character) {
  return GetCategory(character) == UTF8PROC_CATEGORY_ND;
}

bool IsLetterOrNumber(absl::string_view character) {
  const utf8proc_category_t category = GetCategory(character);
  return IsLetter(character) ||
         (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO);
}

bool IsLowercase(absl::string_view character) {
  return GetCategory(character) == UTF8PROC_CATEGORY_LL;
}

bool IsUppercase(absl::string_view character) {
  return GetCategory(character) == UTF8PROC_CATEGORY_LU;
}

std::string EncodeCodePoint(char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data())};
}

size_t CountLeadingWhitespaceBytes(absl::string_view text) {
  absl::string_view remainder = text;
  while (!remainder.empty() && IsWhitespace(GetFirstCharacter(remainder))) {
    remainder.remove_prefix(GetFirstCharacter(remainder).size());
  }
  return text.size() - remainder.size();
}

size_t CountTrailingWhitespaceBytes(absl::string_view text) {
  absl::string_view remainder = text;
  while (!remainder.empty() && IsWhitespace(GetLastCharacter(remainder))) {
    remainder.remove_suffix(GetLastCharacter(remainder).size());
  }
  return text.size() - remainder.size();
}

Text ConvertCase(Sandbox& sandbox, Text text, CaseConversion conversion) {
  TextBuilder builder(sandbox);
  absl::string_view previous;
  absl::string_view remainder = text.view();
  for (const Text character : Characters(sandbox, text)) {
    remainder.remove_prefix(character.size());
    const LetterCase letter_case = SelectLetterCase(conversion, previous);
    const bool is_final_sigma = letter_case == LetterCase::kLower && character.view() == "Σ" &&
                                !previous.empty() && IsCased(previous) &&
                                (remainder.empty() || !IsCased(GetFirstCharacter(remainder)));
    builder.Append(is_final_sigma ? "ς" : ConvertCharacter(character.view(), letter_case),
                   character.GetOrigin(0));
    previous = character.view();
  }
  return builder.Build();
}

}  // namespace caravan::jinja
