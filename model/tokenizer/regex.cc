#include "model/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/utf8.h"

namespace caravan::tokenizer {
namespace {

// The code points added between Unicode 14 (PCRE2 10.42) and Unicode 16 (Oniguruma).
constexpr absl::string_view kNewLetters =
    "\u1C89-\u1C8A\uA7CB-\uA7CD\uA7DA-\uA7DC\U000105C0-\U000105F3\U00010D4A-\U00010D65"
    "\U00010D6F-\U00010D85\U00010EC2-\U00010EC4\U0001123F-\U00011240\U00011380-\U00011389"
    "\U0001138B\U0001138E\U00011390-\U000113B5\U000113B7\U000113D1\U000113D3\U00011BC0-\U00011BE0"
    "\U00011F02\U00011F04-\U00011F10\U00011F12-\U00011F33\U0001342F\U00013441-\U00013446"
    "\U00013460-\U000143FA\U00016100-\U0001611D\U00016D40-\U00016D6C\U00018CFF\U0001B132"
    "\U0001B155\U0001DF25-\U0001DF2A\U0001E030-\U0001E06D\U0001E4D0-\U0001E4EB"
    "\U0001E5D0-\U0001E5ED\U0001E5F0\U0002B739\U0002EBF0-\U0002EE5D\U00031350-\U000323AF";
constexpr absl::string_view kNewMarks =
    "\u0897\u0CF3\u0ECE\U00010D69-\U00010D6D\U00010EFC-\U00010EFF\U00011241\U000113B8-\U000113C0"
    "\U000113C2\U000113C5\U000113C7-\U000113CA\U000113CC-\U000113D0\U000113D2\U000113E1-\U000113E2"
    "\U00011F00-\U00011F01\U00011F03\U00011F34-\U00011F3A\U00011F3E-\U00011F42\U00011F5A"
    "\U00013440\U00013447-\U00013455\U0001611E-\U0001612F\U0001E08F\U0001E4EC-\U0001E4EF"
    "\U0001E5EE-\U0001E5EF";
constexpr absl::string_view kNewDigits =
    "\U00010D40-\U00010D49\U000116D0-\U000116E3\U00011BF0-\U00011BF9\U00011F50-\U00011F59"
    "\U00016130-\U00016139\U00016D70-\U00016D79\U0001CCF0-\U0001CCF9\U0001E4F0-\U0001E4F9"
    "\U0001E5F1-\U0001E5FA";
constexpr absl::string_view kNewOtherNumbers = "\U0001D2C0-\U0001D2D3";
constexpr absl::string_view kNewUppercaseLetters =
    "\u1C89\uA7CB-\uA7CC\uA7DA\uA7DC\U00010D50-\U00010D65";
constexpr absl::string_view kNewLowercaseLetters =
    "\u1C8A\uA7CD\uA7DB\U00010D70-\U00010D85\U0001DF25-\U0001DF2A";
constexpr absl::string_view kNewModifierLetters =
    "\U00010D4E\U00010D6F\U00016D40-\U00016D42\U00016D6B-\U00016D6C\U0001E030-\U0001E06D\U0001E4EB";
constexpr absl::string_view kNewOtherLetters =
    "\U000105C0-\U000105F3\U00010D4A-\U00010D4D\U00010D4F\U00010EC2-\U00010EC4\U0001123F-\U00011240"
    "\U00011380-\U00011389\U0001138B\U0001138E\U00011390-\U000113B5\U000113B7\U000113D1\U000113D3"
    "\U00011BC0-\U00011BE0\U00011F02\U00011F04-\U00011F10\U00011F12-\U00011F33\U0001342F"
    "\U00013441-\U00013446\U00013460-\U000143FA\U00016100-\U0001611D\U00016D43-\U00016D6A\U00018CFF"
    "\U0001B132\U0001B155\U0001E4D0-\U0001E4EA\U0001E5D0-\U0001E5ED\U0001E5F0\U0002B739"
    "\U0002EBF0-\U0002EE5D\U00031350-\U000323AF";
constexpr absl::string_view kNewPunctuation =
    "\u1B4E-\u1B4F\u1B7F\U00010D6E\U000113D4-\U000113D5\U000113D7-\U000113D8\U00011B00-\U00011B09"
    "\U00011BE1\U00011F43-\U00011F4F\U00016D6D-\U00016D6F\U0001E5FF";
constexpr absl::string_view kNewSymbols =
    "\u2427-\u2429\u2FFC-\u2FFF\u31E4-\u31E5\u31EF\U00010D8E-\U00010D8F\U0001CC00-\U0001CCEF"
    "\U0001CD00-\U0001CEB3\U0001F6DC\U0001F774-\U0001F776\U0001F77B-\U0001F77F\U0001F7D9"
    "\U0001F8B2-\U0001F8BB\U0001F8C0-\U0001F8C1\U0001FA75-\U0001FA77\U0001FA87-\U0001FA89\U0001FA8F"
    "\U0001FAAD-\U0001FAAF\U0001FABB-\U0001FABF\U0001FAC6\U0001FACE-\U0001FACF\U0001FADA-\U0001FADC"
    "\U0001FADF\U0001FAE8-\U0001FAE9\U0001FAF7-\U0001FAF8\U0001FBCB-\U0001FBEF";

constexpr auto kNewCodePointsByClass =
    std::to_array<std::pair<absl::string_view, absl::string_view>>({
        {R"(\p{L})", kNewLetters},
        {R"(\p{Lu})", kNewUppercaseLetters},
        {R"(\p{Ll})", kNewLowercaseLetters},
        {R"(\p{Lm})", kNewModifierLetters},
        {R"(\p{Lo})", kNewOtherLetters},
        {R"(\p{M})", kNewMarks},
        {R"(\p{Nd})", kNewDigits},
        {R"(\d)", kNewDigits},
        {R"(\p{P})", kNewPunctuation},
        {R"(\p{S})", kNewSymbols},
    });

// If `pattern` starts with a class escape that PCRE2 and Oniguruma define differently, consumes it
// and returns Oniguruma's definition as the body of a bracket expression. Otherwise returns "".
std::string ConsumeClassEscape(absl::string_view& pattern) {
  const auto consume_prefix = [&](absl::string_view escape) {
    return absl::ConsumePrefix(&pattern, escape);
  };
  // PCRE2's \s includes U+180E.
  if (consume_prefix(R"(\s)")) return R"(\p{White_Space})";
  if (consume_prefix(R"(\S)")) return R"(\P{White_Space})";
  if (consume_prefix(R"(\p{N})")) return absl::StrCat(R"(\p{N})", kNewDigits, kNewOtherNumbers);
  for (const auto& [escape, new_code_points] : kNewCodePointsByClass) {
    if (consume_prefix(escape)) return absl::StrCat(escape, new_code_points);
  }
  return "";
}

// True if `pattern` starts with syntax that PCRE2 and Oniguruma interpret differently.
bool StartsWithIncompatibleSyntax(absl::string_view pattern, bool in_class) {
  if (pattern.size() < 2) return false;
  if (pattern[0] == '\\') {
    return absl::ascii_isalpha(pattern[1]) && !absl::StrContains("fnrtpP", pattern[1]);
  }
  if (in_class) return pattern[0] == '[' || absl::StartsWith(pattern, "&&");
  const bool is_possessive_interval =
      absl::ascii_isdigit(pattern[0]) && pattern.substr(1, 2) == "}+";
  return is_possessive_interval || absl::StartsWith(pattern, "{,") ||
         absl::StartsWith(pattern, "(?m");
}

absl::StatusOr<std::string> TranslateToPcre2(absl::string_view pattern) {
  std::string translation;
  bool in_class = false;
  while (!pattern.empty()) {
    if (const std::string class_body = ConsumeClassEscape(pattern); !class_body.empty()) {
      absl::StrAppend(&translation, in_class ? "" : "[", class_body, in_class ? "" : "]");
      continue;
    }
    if (StartsWithIncompatibleSyntax(pattern, in_class)) {
      return InvalidArgument("the syntax at \"%s\" is not supported", pattern);
    }
    const absl::string_view element = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    if (element == "[" || element == "]") in_class = element == "[";
    absl::StrAppend(&translation, element);
    pattern.remove_prefix(element.size());
  }
  return translation;
}

std::string GetPcre2ErrorMessage(int error_code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error_code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

absl::Status MakeMatchError(int error_code) {
  return InvalidArgument("the tokenizer's pattern cannot split this text: %s",
                         GetPcre2ErrorMessage(error_code));
}

struct Match {
  int return_code;  // From pcre2_match: negative for no match or an error.
  size_t start;
  size_t end;
};

class Pcre2Matcher {
 public:
  // The match limit also counts steps without backtracking, so a lower value would limit the length
  // of a word.
  Pcre2Matcher() { pcre2_set_match_limit(match_context_.get(), UINT32_MAX); }

  Match FindMatch(const pcre2_code* code, absl::string_view text, size_t offset) {
    const int return_code =
        pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), offset,
                    PCRE2_NO_UTF_CHECK, match_data_.get(), match_context_.get());
    const PCRE2_SIZE* ovector = pcre2_get_ovector_pointer(match_data_.get());
    return return_code < 0 ? Match{return_code} : Match{return_code, ovector[0], ovector[1]};
  }

 private:
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> match_context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

thread_local Pcre2Matcher thread_matcher;

}  // namespace

absl::StatusOr<Regex> Regex::Compile(absl::string_view pattern) {
  ASSIGN_OR_RETURN(const std::string translation, TranslateToPcre2(pattern));
  int error_code = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translation.data()), translation.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error_code, &error_offset, nullptr);
  if (code == nullptr) {
    return InvalidArgument("\"%s\" is not a valid pattern: %s", pattern,
                           GetPcre2ErrorMessage(error_code));
  }
  // If JIT compilation fails, pcre2_match falls back to the interpreter.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return Regex({code, pcre2_code_free}, FindAsciiMatcher(pattern));
}

std::string Regex::EscapeLiteral(absl::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (absl::ascii_ispunct(byte)) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

bool Regex::HasMatch(absl::string_view text) const {
  return thread_matcher.FindMatch(code_.get(), text, 0).return_code >= 0;
}

absl::Status Regex::ForEachMatch(
    absl::string_view text,
    absl::FunctionRef<absl::Status(size_t start, size_t end)> on_match) const {
  size_t previous_end = absl::string_view::npos;
  for (size_t offset = 0; offset <= text.size();) {
    const Match match = thread_matcher.FindMatch(code_.get(), text, offset);
    if (match.return_code == PCRE2_ERROR_NOMATCH) break;
    if (match.return_code < 0) return MakeMatchError(match.return_code);
    if (match.end == previous_end) {
      offset += offset < text.size() ? GetUtf8CharacterLength(text[offset]) : 1;
      continue;
    }
    RETURN_IF_ERROR(on_match(match.start, match.end));
    offset = previous_end = match.end;
  }
  return absl::OkStatus();
}

absl::Status Regex::SplitText(absl::string_view text, SegmentCallback on_segment) const {
  size_t emitted_end = 0;
  const auto emit_until = [&](size_t end) {
    const size_t start = std::exchange(emitted_end, end);
    return start == end ? absl::OkStatus() : on_segment(text.substr(start, end - start));
  };
  for (size_t offset = 0; offset < text.size();) {
    if (const size_t length = ascii_matcher_ == nullptr ? 0 : ascii_matcher_(text.substr(offset))) {
      RETURN_IF_ERROR(emit_until(offset += length));
      continue;
    }
    const Match match = thread_matcher.FindMatch(code_.get(), text, offset);
    if (match.return_code == PCRE2_ERROR_NOMATCH) break;
    if (match.return_code < 0) return MakeMatchError(match.return_code);
    RETURN_IF_ERROR(emit_until(match.start));
    RETURN_IF_ERROR(emit_until(match.end));
    offset = match.end;
    if (match.start == match.end && offset < text.size()) {
      offset += GetUtf8CharacterLength(text[offset]);
    }
  }
  return emit_until(text.size());
}

}  // namespace caravan::tokenizer
