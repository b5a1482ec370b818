#pragma once

// A conversation as the client sent it, independent of the protocol.
// proto/caravan/v1/inference.proto documents the fields. JSON values are unparsed text, which
// preserves the order of their keys; an empty string means that the field is unset.

#include <optional>
#include <string>
#include <vector>

namespace caravan {

struct ToolCall {
  bool operator==(const ToolCall&) const = default;

  std::string id;
  std::string name;
  std::string arguments;  // JSON.
};

struct ChatMessage {
  std::string role;
  std::string content;
  std::string name;
  std::vector<ToolCall> tool_calls;
  std::string reasoning;
  std::string tool_call_id;
};

struct ToolDefinition {
  std::string name;
  std::string description;
  std::string parameters;  // JSON.
  bool strict = false;
};

struct ToolChoice {
  enum class Mode { kAuto, kNone, kRequired, kFunction };

  Mode mode = Mode::kAuto;
  std::string function_name;  // For kFunction.
};

struct ChatRequest {
  std::vector<ChatMessage> messages;
  std::vector<ToolDefinition> tools;
  ToolChoice tool_choice;
  bool parallel_tool_calls = true;
  std::string chat_template_kwargs;  // JSON.
  std::optional<bool> add_generation_prompt;
  bool continue_final_message = false;
};

}  // namespace caravan
