#include "cli/batch/request_line.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/json_node.h"
#include "base/ordered_json.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/limits.h"

namespace caravan {
namespace {

// A null member is equivalent to an absent one, as in the HTTP API.
bool HasAnyMember(const OrderedJson& object, std::initializer_list<const char*> keys) {
  return std::ranges::any_of(
      keys, [&](const char* key) { return object.contains(key) && !object[key].is_null(); });
}

std::string FormatLineValue(const OrderedJson& value) {
  return JsonNode(nlohmann::json(value)).FormatValue();
}

absl::StatusOr<OrderedJson> ParseLineObject(const FileLine& line) {
  if (line.is_truncated) {
    return InvalidArgument("the line exceeds the limit of %d bytes", kMaxMessageBytes);
  }
  RETURN_IF_ERROR(CheckUtf8("the line", line.text));
  // The parser would stop at a zero byte, and ignore the rest of the line.
  if (absl::StrContains(line.text, '\0')) {
    return InvalidArgument("not valid JSON: byte %d is 0x00", line.text.find('\0') + 1);
  }
  absl::StatusOr<OrderedJson> json = ParseOrderedJson(line.text);
  if (!json.ok()) {
    // The parser's input is a single line, so it always reports line 1.
    return absl::InvalidArgumentError(
        absl::StrReplaceAll(json.status().message(), {{"at line 1, column", "at column"}}));
  }
  if (json->is_string()) return OrderedJson{{"prompt", *std::move(json)}};
  if (json->is_object()) return json;
  return InvalidArgument(R"(expected a string or an object such as {"prompt": "Hello"}, not %s)",
                         FormatLineValue(*json));
}

// Returns the request body, and sets `endpoint`.
absl::StatusOr<OrderedJson> ParseOpenAiEnvelope(OrderedJson& line, OpenAiEndpoint& endpoint) {
  constexpr auto kKeys = std::to_array<absl::string_view>({"method", "url", "body"});
  for (const auto& [key, value] : line.items()) {
    if (value.is_null() || std::ranges::contains(kKeys, key)) continue;
    return InvalidArgument("unknown key %s; the keys are custom_id, method, url and body",
                           FormatLineValue(key));
  }
  if (HasAnyMember(line, {"method"}) && line["method"] != "POST") {
    return InvalidArgument(R"(method must be "POST", not %s)", FormatLineValue(line["method"]));
  }
  if (line["url"] == "/v1/chat/completions") {
    endpoint = OpenAiEndpoint::kChatCompletions;
  } else if (line["url"] != "/v1/completions") {
    return InvalidArgument(R"(url must be "/v1/chat/completions" or "/v1/completions", not %s)",
                           FormatLineValue(line["url"]));
  }
  if (!line["body"].is_object()) {
    return InvalidArgument("body must be an object, not %s", FormatLineValue(line["body"]));
  }
  return std::move(line["body"]);
}

// Returns the request body, and sets `endpoint`.
absl::StatusOr<OrderedJson> ParsePlainPrompt(OrderedJson& line, const PlainPromptDefaults& defaults,
                                             OpenAiEndpoint& endpoint) {
  const auto prompt_keys = {"prompt", "prompt_token_ids", "messages"};
  if (std::ranges::count_if(prompt_keys,
                            [&](const char* key) { return HasAnyMember(line, {key}); }) != 1) {
    return InvalidArgument(
        R"(expected exactly one of the keys "prompt", "prompt_token_ids", "messages" and "body")");
  }
  if (HasAnyMember(line, {"messages"})) endpoint = OpenAiEndpoint::kChatCompletions;
  // A data frame library writes null in every column that a row does not use.
  OrderedJson body = OrderedJson::object();
  auto& members = body.get_ref<OrderedJson::object_t&>();
  for (auto& [key, value] : line.get_ref<OrderedJson::object_t&>()) {
    if (value.is_null()) continue;
    members.emplace_back(key == "prompt_token_ids" ? "prompt" : key, std::move(value));
  }
  if (!HasAnyMember(body, {"max_tokens", "max_completion_tokens"})) {
    body["max_tokens"] = defaults.max_tokens;
  }
  if (!HasAnyMember(body, {"temperature"})) {
    const bool is_sampled = HasAnyMember(body, {"top_k", "top_p", "min_p", "seed"});
    body["temperature"] = defaults.temperature.value_or(is_sampled ? 1 : 0);
  }
  return body;
}

// Sets the other members of `request` as soon as they are known, so that an error result includes
// custom_id_json.
absl::StatusOr<std::string> ParseRequestBody(const FileLine& line,
                                             const PlainPromptDefaults& defaults,
                                             BatchRequest& request) {
  ASSIGN_OR_RETURN(OrderedJson json, ParseLineObject(line));
  if (const OrderedJson& id = json["custom_id"]; id.is_string() || id.is_number_integer()) {
    request.custom_id_json = id.dump();
  } else if (!id.is_null()) {
    return InvalidArgument("custom_id must be a string or an integer, not %s", FormatLineValue(id));
  }
  json.erase("custom_id");
  ASSIGN_OR_RETURN(const OrderedJson body,
                   HasAnyMember(json, {"method", "url", "body"})
                       ? ParseOpenAiEnvelope(json, request.endpoint)
                       : ParsePlainPrompt(json, defaults, request.endpoint));
  if (HasAnyMember(body, {"stream"}) && body["stream"] == true) {
    return InvalidArgument("stream must be false in a batch");
  }
  return body.dump();
}

}  // namespace

BatchRequest ParseBatchRequest(const FileLine& line, const PlainPromptDefaults& defaults) {
  BatchRequest request;
  request.custom_id_json = absl::StrFormat(R"("line-%d")", line.line_number);
  request.body = ParseRequestBody(line, defaults, request);
  return request;
}

}  // namespace caravan
