#include "cli/bench/prompts_file.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/json.h"
#include "base/json_node.h"
#include "base/status.h"
#include "base/text.h"
#include "base/utf8.h"
#include "cli/parsing/closest_name.h"

namespace caravan {
namespace {

absl::Status CheckRequestKeys(const Json& object) {
  const std::array<std::string, 3> supported_keys = {"prompt", "prompt_token_ids", "max_tokens"};
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::contains(supported_keys, key)) continue;
    const std::optional<std::string> closest_key = FindClosestName(key, supported_keys);
    return InvalidArgument("unknown key %s; %s", JsonNode(Json(key)).FormatValue(),
                           closest_key ? absl::StrCat("did you mean \"", *closest_key, "\"?")
                                       : "the keys are " + absl::StrJoin(supported_keys, ", "));
  }
  return absl::OkStatus();
}

// Integers may be written as 64.0, which is how data frame libraries export an integer column that
// has missing values.
absl::StatusOr<BenchmarkRequest> ParseRequestObject(const JsonNode& object,
                                                    int default_max_tokens) {
  constexpr int kMaxInt = std::numeric_limits<int>::max();
  if (!object.json().is_object()) {
    return object.MakeExpectedError(R"(an object such as {"prompt": "Hello"})");
  }
  RETURN_IF_ERROR(CheckRequestKeys(object.json()));
  const JsonNode prompt = object["prompt"];
  const JsonNode token_ids = object["prompt_token_ids"];
  if (prompt.is_null() == token_ids.is_null()) {
    return InvalidArgument(R"(expected exactly one of "prompt" and "prompt_token_ids")");
  }

  BenchmarkRequest request;
  if (token_ids.is_null()) {
    ASSIGN_OR_RETURN(const absl::string_view text, prompt.GetString());
    if (text.empty()) return InvalidArgument("prompt must not be empty");
    request.prompt = std::string(text);
  } else {
    ASSIGN_OR_RETURN(const std::vector<JsonNode> elements, token_ids.GetArrayElements());
    if (elements.empty()) return InvalidArgument("prompt_token_ids must not be empty");
    for (const JsonNode& element : elements) {
      ASSIGN_OR_RETURN(request.prompt_token_ids.emplace_back(),
                       element.GetIntegralNumber(0, kMaxInt));
    }
  }
  ASSIGN_OR_RETURN(request.max_tokens,
                   object["max_tokens"].GetIntegralNumber(1, kMaxInt, default_max_tokens));
  return request;
}

absl::StatusOr<BenchmarkRequest> ParseRequestLine(absl::string_view line, int default_max_tokens) {
  RETURN_IF_ERROR(CheckUtf8("the line", line));
  const absl::StatusOr<Json> json = ParseJson(line);
  if (!json.ok()) {
    // The parser's input is a single line, so it always reports line 1.
    return absl::InvalidArgumentError(
        absl::StrReplaceAll(json.status().message(), {{"at line 1, column", "at column"}}));
  }
  return ParseRequestObject(JsonNode(*json), default_max_tokens);
}

}  // namespace

absl::StatusOr<std::vector<BenchmarkRequest>> ReadPromptsFile(const std::filesystem::path& path,
                                                              int default_max_tokens) {
  ASSIGN_OR_RETURN(const std::string contents, ReadFile(path));
  std::vector<BenchmarkRequest> requests;
  for (const auto& [line_number, line] : SplitNonBlankLines(contents)) {
    absl::StatusOr<BenchmarkRequest> request = ParseRequestLine(line, default_max_tokens);
    if (!request.ok()) {
      return WithContext(absl::StrCat(path.string(), ", line ", line_number), request.status());
    }
    requests.push_back(*std::move(request));
  }
  if (requests.empty()) return InvalidArgument("%s has no prompts", path.string());
  return requests;
}

}  // namespace caravan
