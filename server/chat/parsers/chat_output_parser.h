#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "server/chat/chat_format.h"
#include "server/chat/chat_request.h"
#include "server/chat/parsers/reasoning_parser.h"
#include "server/chat/parsers/tool_call_parser.h"

namespace caravan {

// What to parse in the outputs of one request.
struct ChatOutputOptions {
  // Returns the text of `token_id` if it is one of marker_tokens, and otherwise an empty view.
  absl::string_view FindMarkerText(TokenId token_id) const;

  const ReasoningFormat* reasoning_format = nullptr;  // If null, no reasoning is parsed.
  ReasoningParser::State initial_reasoning_state = ReasoningParser::State::kBeforeBlock;

  ToolCallFormat tool_call_format = ToolCallFormat::kNone;
  std::vector<std::string> tool_names;  // Sorted.
  bool stop_after_tool_call = false;
  std::string call_id_seed;  // The generated ids are a function of this.

  // The markers that are special tokens, which detokenization would skip.
  std::vector<std::pair<TokenId, absl::string_view>> marker_tokens;
};

// Splits one sequence's text into reasoning, content and tool calls.
class ChatOutputParser {
 public:
  // `options` must outlive the parser.
  ChatOutputParser(const ChatOutputOptions& options, int sequence_index);

  // Consumes `text`, which must be whole characters, and replaces it with the content that can
  // be emitted. Appends to `reasoning` and `tool_calls`. With `is_last`, nothing stays buffered.
  void ParseText(std::string& text, bool is_last, std::string& reasoning,
                 std::vector<ToolCall>& tool_calls);

  bool is_in_reasoning() const { return reasoning_parser_ && reasoning_parser_->is_in_block(); }
  bool has_tool_calls() const { return num_tool_calls_ > 0; }
  int64_t CountBufferBytes() const;

 private:
  void AssignCallId(ToolCall& call);

  const ChatOutputOptions* options_;
  int sequence_index_;
  std::optional<ReasoningParser> reasoning_parser_;
  std::optional<ToolCallParser> tool_call_parser_;
  int num_tool_calls_ = 0;
  std::vector<std::string> model_call_ids_;  // The ids that the model wrote and that were kept.
};

}  // namespace caravan
