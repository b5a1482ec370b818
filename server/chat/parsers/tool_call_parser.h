#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/chat/chat_format.h"
#include "server/chat/chat_request.h"
#include "server/chat/parsers/bracket_scanner.h"
#include "server/chat/parsers/marker_matcher.h"

namespace caravan {

// Extracts the tool calls from a stream of text. It consumes one byte at a time and never rescans,
// so the time is linear and the result does not depend on the chunking.
//
// A call is buffered until its closing bracket. If it is malformed or truncated, all of its text is
// emitted unchanged. The whitespace before a call, and after the last call, is removed.
class ToolCallParser {
 public:
  // `tool_names` must be sorted, and must outlive the parser. A call without a start marker, which
  // could be ordinary JSON content, is accepted only if it names one of `tool_names`. With
  // `stop_after_call`, everything after the first call is discarded.
  ToolCallParser(ToolCallFormat format, std::span<const std::string> tool_names,
                 bool stop_after_call);

  // Each function appends to `text` and `calls`. A call's id is empty unless the model wrote one.
  void ConsumeText(absl::string_view input, std::string& text, std::vector<ToolCall>& calls);
  void Flush(std::string& text);

  int64_t CountBufferBytes() const { return separator_.capacity() + call_text_.capacity(); }

 private:
  enum class State : uint8_t { kText, kHeader, kValue, kStopped };

  // Each function for a call's byte returns false if the byte is not part of the call.
  bool ConsumeHeaderByte(char byte);
  bool ConsumeValueByte(char byte, std::string& text, std::vector<ToolCall>& calls);
  void ConsumeTextByte(char byte, std::string& text);

  void StartCall(absl::string_view start_marker);
  void StartValue(char opening_bracket);
  bool FinishCall(std::vector<ToolCall>& calls);
  void EmitCallAsText(std::string& text);
  void EmitText(absl::string_view bytes, std::string& text);

  ToolCallFormat format_;
  std::span<const std::string> tool_names_;
  bool stop_after_call_;
  MarkerMatcher marker_matcher_;

  State state_ = State::kText;
  bool has_text_ = false;
  bool follows_call_ = false;  // Only separators have been consumed since a call.
  std::string separator_;      // Emitted only if text follows.

  // The current call.
  absl::string_view start_marker_;
  std::string call_text_;  // From the end of start_marker_.
  size_t header_size_ = 0;
  BracketScanner scanner_;
};

}  // namespace caravan
