#include "server/chat/conversation.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/sha256.h"
#include "base/status.h"
#include "server/chat/tool_call_syntax.h"
#include "server/limits.h"

namespace caravan {
namespace {

// Quotes a client's value for an error message.
std::string QuoteValue(absl::string_view value) {
  return absl::StrCat("\"", absl::CHexEscape(value.substr(0, kMaxToolNameLength)), "\"");
}

absl::Status CheckToolName(absl::string_view field, absl::string_view name) {
  if (IsValidToolName(name)) return absl::OkStatus();
  return InvalidArgument("%s is %s, but must be 1 to %d ASCII letters, digits or any of \"_-.:/\"",
                         field, QuoteValue(name), kMaxToolNameLength);
}

// An empty or blank `text` is an empty object.
absl::StatusOr<OrderedJson> ParseObjectField(absl::string_view field, absl::string_view text) {
  if (absl::StripAsciiWhitespace(text).empty()) return OrderedJson::object();
  absl::StatusOr<OrderedJson> json = ParseOrderedJson(text);
  RETURN_IF_ERROR(WithContext(field, json.status()));
  if (json->is_object()) return json;
  return InvalidArgument("%s is a JSON %s, but must be an object", field, json->type_name());
}

// Returns an object with capacity for every key of a message, because a reallocation copies the
// values.
OrderedJson CreateObject() {
  constexpr int kMaxKeys = 7;
  OrderedJson::object_t object;
  object.reserve(kMaxKeys);
  return object;
}

absl::StatusOr<OrderedJson> BuildTools(const ChatRequest& request) {
  OrderedJson tools = OrderedJson::array();
  absl::flat_hash_set<absl::string_view> names;
  for (const ToolDefinition& tool : request.tools) {
    const std::string field = absl::StrFormat("tools[%d].function.", tools.size());
    RETURN_IF_ERROR(CheckToolName(field + "name", tool.name));
    if (!names.insert(tool.name).second) {
      return InvalidArgument("%sname is \"%s\", which an earlier tool has too", field, tool.name);
    }
    OrderedJson function = CreateObject();
    function["name"] = tool.name;
    if (!tool.description.empty()) function["description"] = tool.description;
    if (!tool.parameters.empty()) {
      ASSIGN_OR_RETURN(function["parameters"],
                       ParseObjectField(field + "parameters", tool.parameters));
      const OrderedJson& schema = function["parameters"];
      if (schema.contains("type") && schema["type"] != "object") {
        return InvalidArgument("%sparameters.type is %s, but must be \"object\"", field,
                               schema["type"].dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 64));
      }
    }
    OrderedJson& entry = tools.emplace_back(OrderedJson::object());
    entry["type"] = "function";
    entry["function"] = std::move(function);
  }

  const ToolChoice& choice = request.tool_choice;
  if (choice.mode == ToolChoice::Mode::kRequired && names.empty()) {
    return InvalidArgument("tool_choice is \"required\", but tools is empty");
  }
  if (choice.mode == ToolChoice::Mode::kFunction && !names.contains(choice.function_name)) {
    return InvalidArgument("tool_choice names the function %s, which is not in tools",
                           QuoteValue(choice.function_name));
  }
  return tools;
}

// An id from another model becomes one that Mistral's templates accept. Equal ids stay equal.
std::string ConvertCallId(const std::string& id, ToolCallFormat format) {
  if (!IsMistralFormat(format) || IsMistralCallId(id)) return id;
  return ComputeSha256Hex(id).substr(0, kMistralCallIdLength);
}

absl::StatusOr<OrderedJson> BuildToolCalls(const std::string& message_field,
                                           std::span<const ToolCall> calls, ToolCallFormat format) {
  OrderedJson entries = OrderedJson::array();
  for (const ToolCall& call : calls) {
    const std::string field =
        absl::StrFormat("%s.tool_calls[%d].function.", message_field, entries.size());
    RETURN_IF_ERROR(CheckToolName(field + "name", call.name));
    OrderedJson function = OrderedJson::object();
    function["name"] = call.name;
    ASSIGN_OR_RETURN(function["arguments"], ParseObjectField(field + "arguments", call.arguments));
    OrderedJson& entry = entries.emplace_back(OrderedJson::object());
    entry["id"] = ConvertCallId(call.id, format);
    entry["type"] = "function";
    entry["function"] = std::move(function);
  }
  return entries;
}

// Returns `message.content`, followed by its calls as the model writes them.
std::string FormatContentWithCalls(const ChatMessage& message, ToolCallFormat format) {
  const ToolCallSyntax syntax = GetToolCallSyntax(format);
  std::string content = absl::StrCat(message.content, message.content.empty() ? "" : "\n",
                                     syntax.list_marker, syntax.list_prefix);
  absl::string_view separator;
  for (const ToolCall& call : message.tool_calls) {
    absl::StrAppend(&content, std::exchange(separator, syntax.call_separator), syntax.call_marker,
                    syntax.name_prefix, call.name, syntax.name_suffix, syntax.arguments_marker,
                    call.arguments.empty() ? "{}" : call.arguments, syntax.call_suffix,
                    syntax.call_end_marker);
  }
  absl::StrAppend(&content, syntax.list_suffix);
  return content;
}

absl::StatusOr<std::string> ResolveRole(const std::string& field, const ChatMessage& message,
                                        const TemplateTraits& traits) {
  std::string role =
      message.role == "developer" && !traits.NamesRole("developer") ? "system" : message.role;
  const bool is_standard =
      role == "system" || role == "user" || role == "assistant" || role == "tool";
  // Templates have other string literals too, so a role must at least be an identifier.
  if (!is_standard && !(IsValidToolName(role) && traits.NamesRole(role))) {
    return InvalidArgument(
        "%s.role is %s, but must be \"system\", \"developer\", \"user\", \"assistant\" or \"tool\"",
        field, QuoteValue(role));
  }
  if ((role == "system" && traits.drops_system_messages) ||
      (role == "tool" && traits.drops_tool_messages)) {
    return InvalidArgument("%s.role is \"%s\", but the chat template does not render that role",
                           field, message.role);
  }
  if (role != "assistant" && (!message.tool_calls.empty() || !message.reasoning.empty())) {
    return InvalidArgument("%s.%s is set, but the role is \"%s\" and not \"assistant\"", field,
                           message.tool_calls.empty() ? "reasoning" : "tool_calls", message.role);
  }
  return role;
}

absl::Status AppendMessage(const std::string& field, const ChatMessage& message,
                           const TemplateTraits& traits, OrderedJson& messages) {
  const ToolCallFormat format = traits.tool_call_format;
  OrderedJson& entry = messages.emplace_back(CreateObject());
  ASSIGN_OR_RETURN(entry["role"], ResolveRole(field, message, traits));
  entry["content"] = message.content;
  if (!message.name.empty()) entry["name"] = message.name;
  if (!message.tool_call_id.empty()) {
    entry["tool_call_id"] = ConvertCallId(message.tool_call_id, format);
  }
  if (!message.reasoning.empty()) {
    // Templates read either `reasoning_content` or `reasoning`.
    entry["reasoning_content"] = entry["reasoning"] = message.reasoning;
  }
  if (message.tool_calls.empty()) return absl::OkStatus();

  ASSIGN_OR_RETURN(OrderedJson calls, BuildToolCalls(field, message.tool_calls, format));
  if (traits.drops_tool_calls) {
    if (format == ToolCallFormat::kNone) {
      return InvalidArgument("%s.tool_calls is set, but the chat template does not render calls",
                             field);
    }
    entry["content"] = FormatContentWithCalls(message, format);
  } else if (traits.rejects_parallel_calls) {
    for (size_t i = 0; i < calls.size(); ++i) {
      if (i > 0) messages.push_back({{"role", "assistant"}, {"content", ""}});
      messages.back()["tool_calls"].push_back(std::move(calls[i]));
    }
  } else {
    entry["tool_calls"] = std::move(calls);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> EstimateConversationBytes(const ChatRequest& request) {
  // The objects and keys of one message, tool or call.
  constexpr int64_t kBytesPerEntry = 1536;
  RETURN_IF_ERROR(CheckFieldSize("messages", request.messages.size(), kMaxMessages, "entries"));
  RETURN_IF_ERROR(CheckFieldSize("tools", request.tools.size(), kMaxTools, "entries"));
  int64_t text_bytes = request.chat_template_kwargs.size();
  int64_t json_bytes = EstimateOrderedJsonBytes(request.chat_template_kwargs);
  for (const ChatMessage& message : request.messages) {
    text_bytes += message.role.size() + message.content.size() + message.name.size() +
                  message.reasoning.size() + message.tool_call_id.size();
    json_bytes += kBytesPerEntry;
    for (const ToolCall& call : message.tool_calls) {
      text_bytes += call.id.size() + call.name.size() + call.arguments.size();
      json_bytes += kBytesPerEntry + EstimateOrderedJsonBytes(call.arguments);
    }
  }
  for (const ToolDefinition& tool : request.tools) {
    text_bytes += tool.name.size() + tool.description.size() + tool.parameters.size();
    json_bytes += kBytesPerEntry + EstimateOrderedJsonBytes(tool.parameters);
  }
  RETURN_IF_ERROR(
      CheckFieldSize("the text of messages and tools", text_bytes, kMaxTextBytes, "bytes"));
  return 3 * text_bytes + json_bytes;
}

absl::StatusOr<Conversation> BuildConversation(const ChatRequest& request,
                                               const TemplateTraits& traits, bool includes_tools) {
  Conversation conversation;
  ASSIGN_OR_RETURN(OrderedJson tools, BuildTools(request));
  if (includes_tools) {
    if (traits.drops_tools) {
      return InvalidArgument(
          "tools is set, but the chat template does not render tools; the server needs a "
          "`chat_template` that does");
    }
    conversation.tools = std::move(tools);
  }
  for (size_t i = 0; i < request.messages.size(); ++i) {
    RETURN_IF_ERROR(AppendMessage(absl::StrFormat("messages[%d]", i), request.messages[i], traits,
                                  conversation.messages));
  }
  ASSIGN_OR_RETURN(conversation.chat_template_kwargs,
                   ParseObjectField("chat_template_kwargs", request.chat_template_kwargs));
  return conversation;
}

}  // namespace caravan
