#include "server/chat/parsers/tool_call_payload.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "nlohmann/json.hpp"
#include "server/chat/chat_format.h"
#include "server/chat/parsers/bracket_scanner.h"
#include "server/chat/parsers/python_to_json.h"

namespace caravan {
namespace {

bool IsValidJson(absl::string_view text) {
  return nlohmann::json::accept(text.begin(), text.end());
}

bool IsJsonObjectWithinDepth(absl::string_view text) {
  if (!absl::StartsWith(text, "{") || !IsValidJson(text)) return false;
  BracketScanner scanner;
  return std::ranges::none_of(text, [&](char byte) {
    return scanner.ConsumeByte(byte) == BracketScanner::Result::kInvalid;
  });
}

// Returns the elements of a valid JSON array, or the alternating keys and values of an object.
std::vector<absl::string_view> SplitJsonContainer(absl::string_view container) {
  std::vector<absl::string_view> elements;
  BracketScanner scanner;
  for (size_t index = 0, start = 1; index < container.size(); ++index) {
    const char byte = container[index];
    const bool is_end = scanner.ConsumeByte(byte) == BracketScanner::Result::kComplete;
    const bool is_separator =
        scanner.depth() == 1 && !scanner.is_in_string() && (byte == ',' || byte == ':');
    if (!is_end && !is_separator) continue;
    const absl::string_view element =
        absl::StripAsciiWhitespace(container.substr(start, index - start));
    if (!element.empty()) elements.push_back(element);
    start = index + 1;
  }
  return elements;
}

// Requires valid JSON. Returns an empty string for any other type of value.
std::string DecodeJsonString(absl::string_view value) {
  if (value.front() != '"') return "";
  return nlohmann::json::parse(value.begin(), value.end()).get<std::string>();
}

// Some models write the arguments as a string that contains the object.
std::string ExtractArguments(absl::string_view value) {
  if (value == "null") return "{}";
  if (value.front() != '"') return std::string(value);
  return std::string(absl::StripAsciiWhitespace(DecodeJsonString(value)));
}

// Returns false for an unknown or repeated key, since the call would lose that member's text.
bool ReadCallMembers(absl::string_view object, ToolCall& call) {
  if (object.front() != '{') return false;
  const std::vector<absl::string_view> elements = SplitJsonContainer(object);
  for (size_t i = 0; i + 1 < elements.size(); i += 2) {
    const std::string key = DecodeJsonString(elements[i]);
    const absl::string_view value = elements[i + 1];
    if (key == "function" && value.front() == '{') {
      if (!ReadCallMembers(value, call)) return false;
    } else if ((key == "name" || key == "function") && call.name.empty()) {
      call.name = DecodeJsonString(value);
      if (call.name.empty()) return false;
    } else if ((key == "arguments" || key == "parameters") && call.arguments.empty()) {
      call.arguments = ExtractArguments(value);
      if (!IsJsonObjectWithinDepth(call.arguments)) return false;
    } else if (key == "id") {
      call.id = DecodeJsonString(value);
    } else if (key != "type" || DecodeJsonString(value) != "function") {
      return false;
    }
  }
  return true;
}

// `text` is one call or an array of calls, in JSON or in Python's syntax.
std::vector<ToolCall> ParseCallList(absl::string_view text) {
  const std::string json = IsValidJson(text) ? std::string(text) : TranslatePythonToJson(text);
  if (!IsValidJson(json)) return {};
  std::vector<ToolCall> calls;
  for (const absl::string_view object :
       json.front() == '[' ? SplitJsonContainer(json) : std::vector<absl::string_view>{json}) {
    ToolCall& call = calls.emplace_back();
    if (!ReadCallMembers(object, call) || !IsValidToolName(call.name)) return {};
    if (call.arguments.empty()) call.arguments = "{}";
  }
  return calls;
}

std::vector<ToolCall> MakeNamedCall(absl::string_view name, absl::string_view id,
                                    absl::string_view arguments) {
  name = absl::StripAsciiWhitespace(name);
  if (!IsValidToolName(name) || !IsJsonObjectWithinDepth(arguments)) return {};
  return {{.id = std::string(absl::StripAsciiWhitespace(id)),
           .name = std::string(name),
           .arguments = std::string(arguments)}};
}

}  // namespace

std::vector<ToolCall> ParseToolCallPayload(absl::string_view start_marker, absl::string_view header,
                                           absl::string_view value) {
  header = absl::StripAsciiWhitespace(header);
  if (start_marker == kLlamaFunctionMarker) {
    if (!absl::ConsumeSuffix(&header, ">")) return {};
    return MakeNamedCall(header, /*id=*/"", value);
  }
  if (start_marker == kMistralCallMarker && !header.empty()) {
    const std::pair<absl::string_view, absl::string_view> name_and_id = absl::StrSplit(
        absl::StripSuffix(header, kMistralArgumentsMarker), absl::MaxSplits(kMistralIdMarker, 1));
    return MakeNamedCall(name_and_id.first, name_and_id.second, value);
  }
  // Any other header is the function name of a Python call.
  return ParseCallList(absl::StrCat(header, value));
}

}  // namespace caravan
