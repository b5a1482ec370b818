#include "server/chat/template_traits.h"

#include <initializer_list>
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/ordered_json.h"

namespace caravan {
namespace {

constexpr char kProbeTools[] = R"([{"type": "function", "function": {
    "name": "probe_function", "description": "Returns a value.", "parameters": {
        "type": "object", "required": ["key"],
        "properties": {"key": {"type": "string", "description": "The key."}}}}}])";
constexpr char kProbeSystemMessage[] = R"({"role": "system", "content": "probe_instruction"})";
constexpr char kProbeUserMessage[] = R"({"role": "user", "content": "Hello"})";
constexpr char kProbeToolMessage[] = R"({
    "role": "tool", "name": "probe_function", "tool_call_id": "123456789",
    "content": "probe_result"})";
constexpr char kProbeCall[] = R"({"id": "123456789", "type": "function", "function": {
    "name": "probe_function", "arguments": {"key": "probe_argument"}}})";
constexpr char kLlamaProbeCall[] =
    R"({"name": "probe_function", "parameters": {"key": "probe_argument"}})";

std::string MakeProbeAssistantMessage(absl::string_view calls) {
  return absl::StrCat(R"({"role": "assistant", "content": "", "tool_calls": [)", calls, "]}");
}

// Returns nullopt if the template rejects `messages`, each of which is JSON.
std::optional<std::string> RenderProbe(const ChatTemplate& chat_template, bool has_tools,
                                       std::initializer_list<absl::string_view> messages) {
  OrderedJson message_array = OrderedJson::array();
  for (const absl::string_view message : messages) {
    message_array.push_back(ParseOrderedJson(message).value());
  }
  const OrderedJson tools = ParseOrderedJson(kProbeTools).value();
  const absl::StatusOr<ChatPrompt> prompt = chat_template.RenderPrompt(
      {.messages = &message_array, .tools = has_tools ? &tools : nullptr});
  return prompt.ok() ? std::optional(prompt->text) : std::nullopt;
}

bool OmitsText(const std::optional<std::string>& prompt, absl::string_view text) {
  return prompt && !absl::StrContains(*prompt, text);
}

}  // namespace

bool TemplateTraits::NamesRole(absl::string_view role) const {
  return absl::StrContains(source, absl::StrCat("'", role, "'")) ||
         absl::StrContains(source, absl::StrCat("\"", role, "\""));
}

TemplateTraits DetectTemplateTraits(const ChatTemplate& chat_template, bool has_tools) {
  const auto render_probe = [&](std::initializer_list<absl::string_view> messages) {
    return RenderProbe(chat_template, has_tools, messages);
  };
  const std::optional<std::string> single_call_prompt =
      render_probe({kProbeUserMessage, MakeProbeAssistantMessage(kProbeCall), kProbeToolMessage});
  const std::optional<std::string> parallel_call_prompt = render_probe(
      {kProbeUserMessage, MakeProbeAssistantMessage(absl::StrCat(kProbeCall, ",", kProbeCall)),
       kProbeToolMessage, kProbeToolMessage});
  ToolCallFormat tool_call_format =
      DetectToolCallFormat(chat_template.GetSource(/*has_tools=*/true));
  // Llama 3's JSON calls need no marker, so the source may have none.
  if (tool_call_format == ToolCallFormat::kNone &&
      absl::StrContains(single_call_prompt.value_or(""), kLlamaProbeCall)) {
    tool_call_format = ToolCallFormat::kLlama3;
  }
  const absl::string_view source = chat_template.GetSource(has_tools);
  return {.source = source,
          .tool_call_format = tool_call_format,
          .reasoning_format = DetectReasoningFormat(source),
          .drops_tools = !chat_template.UsesVariable("tools", has_tools) ||
                         OmitsText(render_probe({kProbeUserMessage}), "probe_function"),
          .drops_tool_calls = !absl::StrContains(source, "tool_calls") ||
                              OmitsText(single_call_prompt, "probe_argument"),
          .drops_tool_messages = OmitsText(single_call_prompt, "probe_result"),
          .drops_system_messages = OmitsText(render_probe({kProbeSystemMessage, kProbeUserMessage}),
                                             "probe_instruction"),
          .rejects_parallel_calls = single_call_prompt && !parallel_call_prompt};
}

}  // namespace caravan
