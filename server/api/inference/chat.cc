#include "server/api/inference/chat.h"

#include <cmath>
#include <cstdint>
#include <string>

#include "absl/strings/escaping.h"
#include "base/json.h"
#include "base/status.h"
#include "server/api/proto_fields.h"

namespace caravan {
namespace {

using google::protobuf::Value;

// Json sorts the keys of an object, so the result does not depend on the order of a Protobuf map.
absl::StatusOr<Json> ConvertValueToJson(absl::string_view field, const Value& value) {
  constexpr double kMaxExactInteger = int64_t{1} << 53;
  Json json;
  if (value.has_struct_value()) {
    json = Json::object();
    for (const auto& [key, member] : value.struct_value().fields()) {
      ASSIGN_OR_RETURN(json[key], ConvertValueToJson(field, member));
    }
  } else if (value.has_list_value()) {
    json = Json::array();
    for (const Value& element : value.list_value().values()) {
      ASSIGN_OR_RETURN(json.emplace_back(), ConvertValueToJson(field, element));
    }
  } else if (value.has_number_value()) {
    const double number = value.number_value();
    if (!std::isfinite(number)) {
      return InvalidArgument("%s has the number %g, which JSON cannot represent", field, number);
    }
    const bool is_integer = std::trunc(number) == number && std::abs(number) <= kMaxExactInteger;
    json = is_integer ? Json(static_cast<int64_t>(number)) : Json(number);
  } else if (value.has_string_value()) {
    json = value.string_value();
  } else if (value.has_bool_value()) {
    json = value.bool_value();
  }
  return json;
}

// A string is already JSON text. An unset or null value gives an empty string.
absl::StatusOr<std::string> TranslateJsonField(absl::string_view field, const Value& value) {
  if (value.has_string_value()) return value.string_value();
  ASSIGN_OR_RETURN(const Json json, ConvertValueToJson(field, value));
  return json.is_null() ? "" : json.dump();
}

absl::Status CheckFunctionType(absl::string_view field, absl::string_view type) {
  if (type.empty() || type == "function") return absl::OkStatus();
  return InvalidArgument("%s.type is \"%s\", but must be \"function\"", field,
                         absl::CHexEscape(type.substr(0, 64)));
}

absl::StatusOr<ChatMessage> TranslateChatMessage(size_t index, const v1::ChatMessage& message) {
  ChatMessage result = {.role = message.role(),
                        .content = message.content(),
                        .name = message.name(),
                        .reasoning = message.reasoning(),
                        .tool_call_id = message.tool_call_id()};
  for (const v1::ToolCall& call : message.tool_calls()) {
    RETURN_IF_ERROR(CheckFunctionType(
        absl::StrFormat("messages[%d].tool_calls[%d]", index, result.tool_calls.size()),
        call.type()));
    result.tool_calls.push_back({call.id(), call.function().name(), call.function().arguments()});
  }
  return result;
}

absl::StatusOr<ToolDefinition> TranslateTool(size_t index, const v1::Tool& tool) {
  const std::string field = absl::StrFormat("tools[%d]", index);
  RETURN_IF_ERROR(CheckFunctionType(field, tool.type()));
  const v1::FunctionDefinition& function = tool.function();
  ToolDefinition result = {
      .name = function.name(), .description = function.description(), .strict = function.strict()};
  ASSIGN_OR_RETURN(result.parameters,
                   TranslateJsonField(field + ".function.parameters", function.parameters()));
  return result;
}

absl::StatusOr<ToolChoice> TranslateToolChoice(const Value& value) {
  using Mode = ToolChoice::Mode;
  ASSIGN_OR_RETURN(Json json, ConvertValueToJson("tool_choice", value));
  if (json.is_null() || json == "auto") return ToolChoice{Mode::kAuto};
  if (json == "none") return ToolChoice{Mode::kNone};
  if (json == "required") return ToolChoice{Mode::kRequired};
  if (GetMemberOrNull(json, "type") == "function") json.erase("type");
  const Json& function = GetMemberOrNull(json, "function");
  const Json& name = GetMemberOrNull(function, "name");
  if (name.is_string() && function.size() == 1 && json.size() == 1) {
    return ToolChoice{Mode::kFunction, name.get<std::string>()};
  }
  return InvalidArgument(R"(tool_choice is %s, but must be "auto", "none", "required" or )"
                         R"({"type": "function", "function": {"name": NAME}})",
                         json.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true).substr(0, 128));
}

// Translates the fields that GenerateRequest and TokenizeRequest share.
template <typename Request>
absl::StatusOr<ChatRequest> TranslateConversationFields(const Request& request) {
  ChatRequest chat = {.add_generation_prompt = GET_OPTIONAL_FIELD(request, add_generation_prompt),
                      .continue_final_message = request.continue_final_message()};
  chat.messages.resize(request.messages_size());
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    ASSIGN_OR_RETURN(chat.messages[i], TranslateChatMessage(i, request.messages(i)));
  }
  chat.tools.resize(request.tools_size());
  for (size_t i = 0; i < chat.tools.size(); ++i) {
    ASSIGN_OR_RETURN(chat.tools[i], TranslateTool(i, request.tools(i)));
  }
  ASSIGN_OR_RETURN(chat.chat_template_kwargs,
                   TranslateJsonField("chat_template_kwargs", request.chat_template_kwargs()));
  return chat;
}

}  // namespace

absl::StatusOr<ChatRequest> TranslateChatFields(const v1::GenerateRequest& request) {
  ASSIGN_OR_RETURN(ChatRequest chat, TranslateConversationFields(request));
  ASSIGN_OR_RETURN(chat.tool_choice, TranslateToolChoice(request.tool_choice()));
  chat.parallel_tool_calls = GET_OPTIONAL_FIELD(request, parallel_tool_calls).value_or(true);
  return chat;
}

absl::StatusOr<ChatRequest> TranslateChatFields(const v1::TokenizeRequest& request) {
  return TranslateConversationFields(request);
}

}  // namespace caravan
