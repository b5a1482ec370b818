#include "server/chat/parsers/chat_output_parser.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "base/sha256.h"

namespace caravan {
namespace {

constexpr int kCallIdDigits = 24;

// Bounds the time and memory of the search for a repeated id.
constexpr size_t kMaxModelCallIds = 64;

}  // namespace

absl::string_view ChatOutputOptions::FindMarkerText(TokenId token_id) const {
  for (const auto& [marker_token_id, text] : marker_tokens) {
    if (marker_token_id == token_id) return text;
  }
  return {};
}

ChatOutputParser::ChatOutputParser(const ChatOutputOptions& options, int sequence_index)
    : options_(&options), sequence_index_(sequence_index) {
  if (options.reasoning_format != nullptr) {
    reasoning_parser_.emplace(*options.reasoning_format, options.initial_reasoning_state);
  }
  if (options.tool_call_format != ToolCallFormat::kNone) {
    tool_call_parser_.emplace(options.tool_call_format, options.tool_names,
                              options.stop_after_tool_call);
  }
}

void ChatOutputParser::ParseText(std::string& text, bool is_last, std::string& reasoning,
                                 std::vector<ToolCall>& tool_calls) {
  if (reasoning_parser_) {
    const std::string input = std::exchange(text, {});
    reasoning_parser_->ConsumeText(input, reasoning, text);
    if (is_last) reasoning_parser_->Flush(reasoning, text);
  }
  if (!tool_call_parser_) return;
  const size_t num_earlier_calls = tool_calls.size();
  const std::string input = std::exchange(text, {});
  tool_call_parser_->ConsumeText(input, text, tool_calls);
  if (is_last) tool_call_parser_->Flush(text);
  for (ToolCall& call : std::span(tool_calls).subspan(num_earlier_calls)) AssignCallId(call);
}

int64_t ChatOutputParser::CountBufferBytes() const {
  return (reasoning_parser_ ? reasoning_parser_->CountBufferBytes() : 0) +
         (tool_call_parser_ ? tool_call_parser_->CountBufferBytes() : 0) +
         model_call_ids_.capacity() * sizeof(std::string);
}

void ChatOutputParser::AssignCallId(ToolCall& call) {
  const int call_index = num_tool_calls_++;
  const bool is_mistral = IsMistralFormat(options_->tool_call_format);
  // Mistral's templates render the id, so the model's own id lets the next turn hit the cache.
  if (is_mistral && IsMistralCallId(call.id) && model_call_ids_.size() < kMaxModelCallIds &&
      !std::ranges::contains(model_call_ids_, call.id)) {
    model_call_ids_.push_back(call.id);
    return;
  }
  const std::string digest =
      ComputeSha256Hex(absl::StrCat(options_->call_id_seed, " ", sequence_index_, " ", call_index));
  call.id = is_mistral ? digest.substr(0, kMistralCallIdLength)
                       : "call_" + digest.substr(0, kCallIdDigits);
}

}  // namespace caravan
