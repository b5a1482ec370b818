#include "cli/parsing/config_line.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/status.h"
#include "base/utf8.h"

namespace caravan {
namespace {

bool IsEmptyOrComment(absl::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  return text.empty() || text.front() == '#' || text.front() == ';';
}

// No-break spaces are common in text copied from a web page, and invisible in an error message.
absl::Status CheckForNoBreakSpace(absl::string_view unquoted_text) {
  if (!absl::StrContains(unquoted_text, "\u00A0")) return absl::OkStatus();
  return InvalidArgument("replace the no-break space (U+00A0) with a space");
}

// `text` starts with a single or double quote.
absl::StatusOr<std::string> ParseQuotedValue(absl::string_view text) {
  const char quote = text.front();
  size_t end_index = 1;
  while (end_index < text.size() && text[end_index] != quote)
    end_index += quote == '"' && text[end_index] == '\\' ? 2 : 1;
  if (end_index >= text.size()) return InvalidArgument("the value %s has no closing quote", text);
  if (!IsEmptyOrComment(text.substr(end_index + 1))) {
    return InvalidArgument("the value %s has text after its closing quote", text);
  }
  if (quote == '\'') return std::string(text.substr(1, end_index - 1));
  const absl::StatusOr<Json> json = ParseJson(text.substr(0, end_index + 1));
  if (!json.ok()) {
    return InvalidArgument("the value %s has an invalid escape; use single quotes", text);
  }
  return json->get<std::string>();
}

absl::StatusOr<std::string> ParseConfigValue(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (IsEmptyOrComment(text)) return InvalidArgument("the value is missing");
  if (text.front() == '"' || text.front() == '\'') return ParseQuotedValue(text);
  if (absl::StartsWith(text, "“") || absl::StartsWith(text, "‘")) {
    return InvalidArgument("the value %s has typographic quotes; use \" or '", text);
  }
  size_t end_index = 1;
  while (end_index < text.size() && (!absl::ascii_isspace(text[end_index - 1]) ||
                                     (text[end_index] != '#' && text[end_index] != ';'))) {
    ++end_index;
  }
  text = absl::StripTrailingAsciiWhitespace(text.substr(0, end_index));
  RETURN_IF_ERROR(CheckForNoBreakSpace(text));
  if (text.front() == '[' && text.back() == ']') {
    return InvalidArgument("expected one value, not the list %s", text);
  }
  return std::string(text);
}

}  // namespace

absl::StatusOr<std::optional<ConfigEntry>> ParseConfigLine(absl::string_view line) {
  line = absl::StripAsciiWhitespace(line);
  // "---" starts a YAML document, whose first entry gives a more specific error.
  if (IsEmptyOrComment(line) || line == "---") return std::nullopt;
  RETURN_IF_ERROR(CheckUtf8("the line", line));
  if (absl::StrContains(line, '\0')) return InvalidArgument("the line is not UTF-8 text");
  if (line.front() == '[') return InvalidArgument("sections are not supported; remove %s", line);

  const size_t key_length = std::min(line.find_first_of("=:# \t"), line.size());
  ConfigEntry entry = {.key = std::string(line.substr(0, key_length))};
  RETURN_IF_ERROR(CheckForNoBreakSpace(entry.key));
  absl::string_view suffix = absl::StripLeadingAsciiWhitespace(line.substr(key_length));
  if (key_length > 0 && IsEmptyOrComment(suffix)) return entry;
  entry.is_yaml = absl::ConsumePrefix(&suffix, ":");
  // The line is not quoted, because it may contain a secret.
  if (key_length == 0 || !(entry.is_yaml || absl::ConsumePrefix(&suffix, "="))) {
    return InvalidArgument("expected KEY = VALUE, such as max-seq-len = 4096");
  }
  if (entry.is_yaml) return entry;
  const absl::StatusOr<std::string> value = ParseConfigValue(suffix);
  if (!value.ok()) return WithContext(entry.key, value.status());
  if (absl::StrContains(*value, '\0')) return InvalidArgument("%s contains a null byte", entry.key);
  entry.value = *value;
  return entry;
}

}  // namespace caravan
