#include "server/chat/chat_template_rendering.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "nlohmann/json.hpp"
#include "server/chat/template/json_conversion.h"
#include "server/chat/template/unicode.h"
#include "server/limits.h"

namespace caravan {
namespace {

using jinja::Dict;
using jinja::Sandbox;
using jinja::Text;
using jinja::Value;

// transformers appends this tag to the final message, and truncates the text at the tag.
constexpr absl::string_view kContinuationTag = "CONTINUE_FINAL_MESSAGE_TAG ";

Value MakeTrustedString(Sandbox& sandbox, absl::string_view text) {
  return Value::FromText(Text::FromView(sandbox, text));
}

const std::string& GetFinalContent(const ChatTemplateInput& input) {
  return input.messages->back().at("content").get_ref<const std::string&>();
}

absl::Status ValidateTemplateInput(const ChatTemplateInput& input) {
  if (input.messages == nullptr || !input.messages->is_array() || input.messages->empty() ||
      !std::ranges::all_of(*input.messages, &nlohmann::ordered_json::is_object)) {
    return InvalidArgument("messages must be a non-empty array of objects");
  }
  if (HasTools(input) && !input.tools->is_array()) return InvalidArgument("tools must be an array");
  if (input.continue_final_message) {
    if (input.add_generation_prompt) {
      return InvalidArgument("continue_final_message and add_generation_prompt are both true");
    }
    const auto content = input.messages->back().find("content");
    if (content == input.messages->back().end() || !content->is_string()) {
      return InvalidArgument("continue_final_message is true, but messages[%d] has no content",
                             input.messages->size() - 1);
    }
  }
  const nlohmann::ordered_json* const kwargs = input.chat_template_kwargs;
  if (kwargs == nullptr || kwargs->is_null()) return absl::OkStatus();
  if (!kwargs->is_object()) return InvalidArgument("chat_template_kwargs must be an object");
  for (const char* name :
       {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
    if (kwargs->contains(name)) {
      return InvalidArgument("chat_template_kwargs has the key \"%s\"; set the field %s instead",
                             name, name);
    }
  }
  return absl::OkStatus();
}

// Some templates build a special token from the role, as in '<|' + role + '|>', so a standard role
// counts as the template's own text.
Value TrustStandardRole(Sandbox& sandbox, const Value& role) {
  constexpr auto kStandardRoles =
      std::to_array<absl::string_view>({"system", "developer", "user", "assistant", "tool"});
  const bool is_standard =
      role.is_string() && std::ranges::contains(kStandardRoles, role.text().view());
  return is_standard ? MakeTrustedString(sandbox, role.text().view()) : role;
}

// As in transformers, null members are dropped, and the reasoning gets both of its usual names.
Value ConvertMessage(Sandbox& sandbox, const nlohmann::ordered_json& json, bool is_continued) {
  const Dict original = jinja::ConvertFromJson(sandbox, json).dict();
  const Value* reasoning = nullptr;
  for (const char* name : {"reasoning", "thinking", "reasoning_content"}) {
    const Value* const value = original.FindValue(sandbox, MakeTrustedString(sandbox, name));
    if (value != nullptr && !value->is_none()) reasoning = value;
  }
  Dict* const message = Dict::Create(sandbox, original.entries().size());
  if (reasoning != nullptr)
    message->AppendEntry(MakeTrustedString(sandbox, "thinking"), *reasoning);
  for (auto [key, value] : original.entries()) {
    if (value.is_none()) continue;
    if (key.text().view() == "role") value = TrustStandardRole(sandbox, value);
    if (key.text().view() == "content" && is_continued) {
      value = Value::FromText(jinja::TextBuilder::Concatenate(
          sandbox, value.text(),
          Text::FromView(sandbox, kContinuationTag, jinja::Origin::kCaller)));
    }
    message->SetValue(sandbox, key, value);
  }
  if (reasoning != nullptr) {
    message->SetValue(sandbox, MakeTrustedString(sandbox, "reasoning_content"), *reasoning);
  }
  return Value::FromDict(message);
}

void DefineChatVariables(const std::map<std::string, std::string>& named_tokens,
                         const ChatTemplateInput& input, Sandbox& sandbox, Dict& variables) {
  const auto define_variable = [&](absl::string_view name, const Value& value) {
    variables.AppendEntry(MakeTrustedString(sandbox, name), value);
  };
  for (const auto& [name, text] : named_tokens)
    define_variable(name, MakeTrustedString(sandbox, text));
  jinja::ArenaVector<Value> messages(sandbox, input.messages->size());
  for (const nlohmann::ordered_json& message : *input.messages) {
    const bool is_continued = input.continue_final_message && &message == &input.messages->back();
    messages.Append(ConvertMessage(sandbox, message, is_continued));
  }
  define_variable("messages", Value::FromElements(messages.span()));
  define_variable(
      "tools", HasTools(input) ? jinja::ConvertFromJson(sandbox, *input.tools) : Value::MakeNone());
  define_variable("documents", Value::MakeNone());
  define_variable("add_generation_prompt", Value::FromBool(input.add_generation_prompt));
  if (input.chat_template_kwargs == nullptr || input.chat_template_kwargs->is_null()) return;
  for (const auto& [name, value] :
       jinja::ConvertFromJson(sandbox, *input.chat_template_kwargs).dict().entries()) {
    variables.AppendEntry(name, value);
  }
}

// Removes the continuation tag and the text after it, which would close the final turn.
absl::Status TruncateAtContinuationTag(absl::string_view final_content,
                                       jinja::RenderedText& prompt) {
  const absl::string_view text = prompt.text;
  final_content.remove_prefix(jinja::CountLeadingWhitespaceBytes(final_content));
  final_content.remove_suffix(jinja::CountTrailingWhitespaceBytes(final_content));
  size_t end = text.rfind(kContinuationTag.substr(0, kContinuationTag.size() - 1));
  // Unlike string_view::find, memmem takes linear time.
  if (end == absl::string_view::npos ||
      memmem(text.data(), text.size(), final_content.data(), final_content.size()) == nullptr) {
    return InvalidArgument(
        "continue_final_message is true, but the chat template omits or changes the content of "
        "the final message");
  }
  const bool template_trims_content = !absl::StartsWith(text.substr(end), kContinuationTag);
  if (template_trims_content) end -= jinja::CountTrailingWhitespaceBytes(text.substr(0, end));
  prompt.text.resize(end);
  std::erase_if(prompt.caller_ranges, [end](ByteRange range) { return range.start >= end; });
  for (ByteRange& range : prompt.caller_ranges) range.end = std::min(range.end, end);
  return absl::OkStatus();
}

}  // namespace

bool HasTools(const ChatTemplateInput& input) {
  return input.tools != nullptr && !input.tools->empty();
}

absl::StatusOr<jinja::RenderedText> RenderConversation(
    const jinja::Template& compiled_template,
    const std::map<std::string, std::string>& named_tokens, const ChatTemplateInput& input,
    jinja::ReserveMemoryCallback reserve_memory) {
  RETURN_IF_ERROR(ValidateTemplateInput(input));
  absl::StatusOr<jinja::RenderedText> prompt = compiled_template.Render(
      [&](Sandbox& sandbox, Dict& variables) {
        DefineChatVariables(named_tokens, input, sandbox, variables);
      },
      {.limits = {.max_text_bytes = kMaxTextBytes},
       .reserve_memory = std::move(reserve_memory),
       .wall_time = absl::Now()});
  if (absl::IsInvalidArgument(prompt.status())) {
    return WithContext("the chat template cannot render messages", prompt.status());
  }
  if (prompt.ok() && input.continue_final_message) {
    RETURN_IF_ERROR(TruncateAtContinuationTag(GetFinalContent(input), *prompt));
  }
  return prompt;
}

bool EndsInReasoning(const jinja::RenderedText& prompt, const ChatTemplateInput& input,
                     const ReasoningFormat& format) {
  // The final turn starts after the caller's text in the earlier turns.
  const size_t content_bytes = input.continue_final_message ? GetFinalContent(input).size() : 0;
  size_t turn_start = 0;
  for (const ByteRange range : prompt.caller_ranges) {
    if (range.end + content_bytes <= prompt.text.size()) turn_start = range.end;
  }
  const absl::string_view final_turn = absl::string_view(prompt.text).substr(turn_start);
  const size_t block_start = final_turn.rfind(format.start_marker);
  return block_start != absl::string_view::npos &&
         !absl::StrContains(final_turn.substr(block_start), format.end_marker);
}

}  // namespace caravan
