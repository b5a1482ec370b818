#include "server/api/openai/chat_fields.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/ordered_json.h"
#include "server/chat/chat_renderer.h"
#include "server/engine/loaded_model.h"

namespace caravan {
namespace {

// Reads {"type": "function", "function": {...}}, and calls `read_function` on the inner object.
void ReadFunctionWrapper(FieldReader& wrapper, FieldReader::Visitor read_function) {
  wrapper["type"].RequireOneOf({R"("function")"});
  wrapper["function"].RequireValue().ReadObject(read_function);
}

void ReadMessageContent(FieldReader content, std::string& text) {
  if (content.is_null() || content.is_string()) return content.ReadValue(text);
  if (!content.is_array()) return content.SetTypeError("a string or an array of text parts");
  absl::string_view separator;
  content.ReadElements([&](FieldReader& element) {
    element.ReadObject([&](FieldReader& part) {
      std::string part_text;
      part["type"].RequireValue().RequireOneOf({R"("text")"});
      part["text"].RequireValue().ReadValue(part_text);
      absl::StrAppend(&text, std::exchange(separator, "\n"), part_text);
    });
  });
}

// Clients return a response's message unchanged, so this function and the next accept the members
// that a stream or the openai package derives from the other members.
void ReadMessageToolCall(FieldReader& call_field, ToolCall& call) {
  call_field["id"].ReadValue(call.id);
  call_field["index"];
  ReadFunctionWrapper(call_field, [&](FieldReader& function) {
    function["name"].RequireValue().ReadValue(call.name);
    function["arguments"].ReadJsonText(call.arguments);
    function["parsed_arguments"];
  });
}

void ReadChatMessage(FieldReader& message_field, ChatMessage& message) {
  message_field["role"].RequireValue().ReadValue(message.role);
  ReadMessageContent(message_field["content"], message.content);
  message_field["name"].ReadValue(message.name);
  message_field["tool_call_id"].ReadValue(message.tool_call_id);
  message_field["tool_calls"].ReadElements([&](FieldReader& element) {
    element.ReadObject(
        [&](FieldReader& call) { ReadMessageToolCall(call, message.tool_calls.emplace_back()); });
  });

  std::string reasoning_content;
  message_field["reasoning"].ReadValue(message.reasoning);
  message_field["reasoning_content"].ReadValue(reasoning_content);
  if (message.reasoning.empty()) {
    message.reasoning = std::move(reasoning_content);
  } else if (!reasoning_content.empty() && reasoning_content != message.reasoning) {
    message_field["reasoning_content"].SetError("differs from reasoning, which is its synonym");
  }

  message_field["parsed"];
  message_field["annotations"].RequireEmpty();
  message_field["refusal"].RequireEmpty();
  message_field["function_call"].RequireEmpty("use tool_calls");
}

void ReadToolDefinition(FieldReader& tool_field, ToolDefinition& tool) {
  ReadFunctionWrapper(tool_field, [&](FieldReader& function) {
    function["name"].RequireValue().ReadValue(tool.name);
    function["description"].ReadValue(tool.description);
    function["parameters"].ReadJsonText(tool.parameters);
    function["strict"].ReadValue(tool.strict);
  });
}

void ReadToolChoice(FieldReader field, ToolChoice& choice) {
  if (field.is_string()) {
    field.RequireOneOf({R"("auto")", R"("none")", R"("required")"});
    if (field.json() == "none") choice.mode = ToolChoice::Mode::kNone;
    if (field.json() == "required") choice.mode = ToolChoice::Mode::kRequired;
    return;
  }
  field.ReadObject([&](FieldReader& wrapper) {
    choice.mode = ToolChoice::Mode::kFunction;
    ReadFunctionWrapper(wrapper, [&](FieldReader& function) {
      function["name"].RequireValue().ReadValue(choice.function_name);
    });
  });
}

// Reads `chat_template_kwargs`, and adds the variable that corresponds to `reasoning_effort`.
void ReadTemplateVariables(FieldReader& root, const LoadedModel& model, ChatRequest& chat) {
  FieldReader kwargs = root["chat_template_kwargs"];
  FieldReader effort = root["reasoning_effort"];
  if (!kwargs.is_null() && !kwargs.json().is_object()) return kwargs.SetTypeError("an object");
  if (effort.is_null()) return kwargs.ReadJsonText(chat.chat_template_kwargs);
  if (!effort.is_string()) return effort.SetTypeError("a string");

  const auto uses_variable = [&](absl::string_view name) {
    return model.chat_renderer->chat_template().UsesVariable(name,
                                                             /*has_tools=*/!chat.tools.empty());
  };
  OrderedJson variables = kwargs.json();
  const auto set_variable = [&](const std::string& name, const OrderedJson& value) {
    if (variables.emplace(name, OrderedJson(value)).first.value() == value) return;
    effort.SetError(absl::StrCat("contradicts chat_template_kwargs.", name));
  };
  if (uses_variable("reasoning_effort")) {
    set_variable("reasoning_effort", effort.json());
  } else if (uses_variable("enable_thinking")) {
    effort.RequireOneOf({R"("none")", R"("medium")"});
    set_variable("enable_thinking", effort.json() != "none");
  } else {
    effort.SetError(
        "is not supported, because the chat template reads neither reasoning_effort nor "
        "enable_thinking");
  }
  chat.chat_template_kwargs = variables.dump();
}

}  // namespace

void ReadChatFields(FieldReader& root, const LoadedModel& model, ChatRequest& chat) {
  root["messages"].RequireValue().ReadElements([&](FieldReader& element) {
    element.ReadObject(
        [&](FieldReader& message) { ReadChatMessage(message, chat.messages.emplace_back()); });
  });
  if (chat.messages.empty()) root["messages"].SetError("is empty");
  root["tools"].ReadElements([&](FieldReader& element) {
    element.ReadObject(
        [&](FieldReader& tool) { ReadToolDefinition(tool, chat.tools.emplace_back()); });
  });
  ReadToolChoice(root["tool_choice"], chat.tool_choice);
  root["parallel_tool_calls"].ReadValue(chat.parallel_tool_calls);
  root["add_generation_prompt"].ReadValue(chat.add_generation_prompt);
  root["continue_final_message"].ReadValue(chat.continue_final_message);
  ReadTemplateVariables(root, model, chat);

  root["functions"].RequireEmpty("use tools");
  root["function_call"].RequireEmpty("use tool_choice");
  root["chat_template"].RequireEmpty("start the server with the option `chat_template`");
  root["documents"].RequireEmpty("use chat_template_kwargs.documents");
}

}  // namespace caravan
