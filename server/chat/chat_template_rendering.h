#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/chat/chat_format.h"
#include "server/chat/chat_template.h"
#include "server/chat/template/template.h"

namespace caravan {

bool HasTools(const ChatTemplateInput& input);

// Returns the text of transformers' apply_chat_template. `named_tokens` maps a variable, such as
// "bos_token", to its value. Uses `reserve_memory` instead of `input.reserve_memory`.
absl::StatusOr<jinja::RenderedText> RenderConversation(
    const jinja::Template& compiled_template,
    const std::map<std::string, std::string>& named_tokens, const ChatTemplateInput& input,
    jinja::ReserveMemoryCallback reserve_memory = nullptr);

// True if the final turn of `prompt`, the result for `input`, has an open reasoning block.
bool EndsInReasoning(const jinja::RenderedText& prompt, const ChatTemplateInput& input,
                     const ReasoningFormat& format);

}  // namespace caravan
