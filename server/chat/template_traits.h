#pragma once

#include "absl/strings/string_view.h"
#include "server/chat/chat_format.h"
#include "server/chat/chat_template.h"

namespace caravan {

// What a chat template does with each part of a conversation.
struct TemplateTraits {
  // True if the template has `role` as a string literal.
  bool NamesRole(absl::string_view role) const;

  absl::string_view source;
  ToolCallFormat tool_call_format = ToolCallFormat::kNone;
  const ReasoningFormat* reasoning_format = nullptr;

  // Each is true if the template accepts that part but omits it from the prompt.
  bool drops_tools = false;
  bool drops_tool_calls = false;
  bool drops_tool_messages = false;
  bool drops_system_messages = false;

  bool rejects_parallel_calls = false;  // An assistant message may have only one tool call.
};

// Inspects the source and renders sample conversations, with the template that applies to requests
// with or without tools. `chat_template` must outlive the result.
TemplateTraits DetectTemplateTraits(const ChatTemplate& chat_template, bool has_tools);

}  // namespace caravan
