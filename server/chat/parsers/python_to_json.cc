#include "server/chat/parsers/python_to_json.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace caravan {
namespace {

// Each Translate function consumes a prefix of `input`, and appends its translation to `json`.

void TranslatePythonString(absl::string_view& input, std::string& json) {
  const char quote = input.front();
  json.push_back('"');
  size_t index = 1;
  for (; index < input.size() && input[index] != quote; ++index) {
    if (input[index] == '"') json.push_back('\\');
    if (input[index] != '\\' || index + 1 == input.size()) {
      json.push_back(input[index]);
      continue;
    }
    const char escape = input[++index];
    if (escape == '\'') {
      json.push_back(escape);
    } else if (escape == 'x') {
      json += "\\u00";
    } else if (absl::StrContains("\"\\bfnrtuavUN01234567", escape)) {
      json += {'\\', escape};  // JSON rejects the escapes that only Python has.
    } else {
      json += {'\\', '\\', escape};  // Python keeps the backslash, as in "\d".
    }
  }
  if (index < input.size()) json.push_back('"');
  input.remove_prefix(std::min(index + 1, input.size()));
}

bool IsPythonWordCharacter(char character) {
  return absl::ascii_isalnum(character) || absl::StrContains("_.+-", character);
}

// Translates a function name, a keyword, a constant or a number. Returns true if it opens a call.
bool TranslatePythonWord(absl::string_view& input, std::string& json) {
  const absl::string_view word =
      input.substr(0, std::ranges::find_if_not(input, IsPythonWordCharacter) - input.begin());
  input = absl::StripLeadingAsciiWhitespace(input.substr(word.size()));
  if (absl::ConsumePrefix(&input, "(")) {
    absl::StrAppend(&json, R"({"name": ")", absl::StripSuffix(word, ".call"),
                    R"(", "arguments": {)");
    return true;
  }
  if (absl::ConsumePrefix(&input, "=")) {
    absl::StrAppend(&json, "\"", word, "\": ");
  } else if (word == "True" || word == "False") {
    json += absl::AsciiStrToLower(word);
  } else {
    absl::StrAppend(&json, word == "None" ? "null" : word);
    // Keeps adjacent words from forming one number.
    if (!input.empty() && IsPythonWordCharacter(input.front())) json.push_back(' ');
  }
  return false;
}

}  // namespace

std::string TranslatePythonToJson(absl::string_view expression) {
  std::string json;
  std::vector<const char*> parenthesis_closers;  // The JSON for each open parenthesis's ")".
  while (!(expression = absl::StripLeadingAsciiWhitespace(expression)).empty()) {
    const char character = expression.front();
    if (character == '"' || character == '\'') {
      TranslatePythonString(expression, json);
      continue;
    }
    if (IsPythonWordCharacter(character)) {
      if (TranslatePythonWord(expression, json)) parenthesis_closers.push_back("}}");
      continue;
    }
    expression.remove_prefix(1);
    // Python allows a trailing comma.
    if (absl::StrContains("}])", character) && json.ends_with(", ")) json.resize(json.size() - 2);
    if (character == '(') {
      json.push_back('[');
      parenthesis_closers.push_back("]");
    } else if (character == ')' && !parenthesis_closers.empty()) {
      json += parenthesis_closers.back();
      parenthesis_closers.pop_back();
    } else {
      json.push_back(character);
      if (character == ',' || character == ':') json.push_back(' ');
    }
  }
  return json;
}

}  // namespace caravan
