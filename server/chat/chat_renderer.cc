#include "server/chat/chat_renderer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "server/chat/conversation.h"

namespace caravan {
namespace {

absl::Status CheckFinalMessageOptions(const ChatRequest& request) {
  if (request.continue_final_message && request.add_generation_prompt.value_or(false)) {
    return InvalidArgument("continue_final_message and add_generation_prompt are both true");
  }
  if (request.continue_final_message && !request.messages.back().tool_calls.empty()) {
    return InvalidArgument("continue_final_message is true, but messages[%d] has tool_calls",
                           request.messages.size() - 1);
  }
  return absl::OkStatus();
}

void SelectReasoningParser(const ChatRequest& request, const ChatPrompt& prompt,
                           const ReasoningFormat& format, ChatOutputOptions& options) {
  using State = ReasoningParser::State;
  const absl::string_view text = absl::StripTrailingAsciiWhitespace(prompt.text);
  if (prompt.ends_in_reasoning) {
    options.initial_reasoning_state =
        absl::EndsWith(text, format.start_marker) ? State::kBlockStart : State::kInBlock;
  } else if (absl::EndsWith(text, format.end_marker) ||
             (request.continue_final_message && !request.messages.back().content.empty())) {
    return;  // The prompt ends after the reasoning block.
  }
  options.reasoning_format = &format;
}

absl::Status SelectToolCallParser(const ChatRequest& request, ToolCallFormat template_format,
                                  ChatOutputOptions& options) {
  const bool is_known_format = template_format != ToolCallFormat::kNone;
  if (!is_known_format && request.tool_choice.mode == ToolChoice::Mode::kAuto) {
    return InvalidArgument(
        "tool_choice is \"auto\", but the chat template has none of the supported tool-call "
        "formats: Hermes, Llama 3, Mistral and Granite; use \"required\" or name a function");
  }
  // A grammar can force any model to write a supported format.
  options.tool_call_format = is_known_format ? template_format : ToolCallFormat::kHermes;
  for (const ToolDefinition& tool : request.tools) options.tool_names.push_back(tool.name);
  std::ranges::sort(options.tool_names);
  // The grammar of a forced call already has the limit.
  options.stop_after_tool_call =
      !request.parallel_tool_calls && request.tool_choice.mode == ToolChoice::Mode::kAuto;
  return absl::OkStatus();
}

}  // namespace

ChatRenderer::ChatRenderer(std::unique_ptr<const ChatTemplate> chat_template,
                           const Tokenizer& tokenizer)
    : chat_template_(std::move(chat_template)),
      tokenizer_(tokenizer),
      traits_without_tools_(DetectTemplateTraits(*chat_template_, /*has_tools=*/false)),
      traits_with_tools_(DetectTemplateTraits(*chat_template_, /*has_tools=*/true)) {}

absl::StatusOr<RenderedChat> ChatRenderer::RenderChat(const ChatRequest& request,
                                                      const MemoryReserver& reserve_memory) const {
  if (request.messages.empty()) return InvalidArgument("messages is empty");
  // With tools in its prompt, a model would write calls despite tool_choice "none".
  const bool has_tools =
      !request.tools.empty() && request.tool_choice.mode != ToolChoice::Mode::kNone;
  RETURN_IF_ERROR(WithContext("messages", chat_template_->GetStatus(has_tools)));
  RETURN_IF_ERROR(CheckFinalMessageOptions(request));
  const TemplateTraits& traits = has_tools ? traits_with_tools_ : traits_without_tools_;

  ASSIGN_OR_RETURN(const int64_t conversation_bytes, EstimateConversationBytes(request));
  RETURN_IF_ERROR(ReserveBytes(reserve_memory, conversation_bytes));
  ASSIGN_OR_RETURN(const Conversation conversation, BuildConversation(request, traits, has_tools));
  ChatOutputOptions options;
  if (has_tools) RETURN_IF_ERROR(SelectToolCallParser(request, traits.tool_call_format, options));

  const ChatTemplateInput input = {
      .messages = &conversation.messages,
      .tools = &conversation.tools,
      .chat_template_kwargs = &conversation.chat_template_kwargs,
      .add_generation_prompt =
          request.add_generation_prompt.value_or(!request.continue_final_message),
      .continue_final_message = request.continue_final_message,
      .reserve_memory = [&](int64_t num_bytes) {
        return ReserveBytes(reserve_memory, conversation_bytes + num_bytes);
      }};
  ASSIGN_OR_RETURN(ChatPrompt prompt, chat_template_->RenderPrompt(input));
  if (traits.reasoning_format != nullptr) {
    SelectReasoningParser(request, prompt, *traits.reasoning_format, options);
  }
  AddMarkerTokens(options);
  return RenderedChat{std::move(prompt.token_ids), std::move(options)};
}

void ChatRenderer::AddMarkerTokens(ChatOutputOptions& options) const {
  const auto [start_markers, end_marker] = GetToolCallMarkers(options.tool_call_format);
  std::vector<absl::string_view> markers(std::from_range, start_markers);
  if (!end_marker.empty()) markers.push_back(end_marker);
  if (IsMistralFormat(options.tool_call_format)) {
    markers.insert(markers.end(), {kMistralIdMarker, kMistralArgumentsMarker});
  }
  if (const ReasoningFormat* format = options.reasoning_format) {
    markers.insert(markers.end(), {format->start_marker, format->end_marker});
  }
  for (const absl::string_view marker : markers) {
    if (const std::optional<TokenId> token_id = FindSpecialToken(tokenizer_, marker)) {
      options.marker_tokens.emplace_back(*token_id, marker);
    }
  }
}

std::optional<TokenId> FindSpecialToken(const Tokenizer& tokenizer, absl::string_view text) {
  const absl::StatusOr<std::vector<TokenId>> tokens =
      tokenizer.Encode(text, /*add_special_tokens=*/false);
  if (tokens.ok() && tokens->size() == 1 &&
      tokenizer.Decode(*tokens, /*skip_special_tokens=*/false) == text &&
      tokenizer.Decode(*tokens, /*skip_special_tokens=*/true).empty()) {
    return tokens->front();
  }
  return std::nullopt;
}

}  // namespace caravan
