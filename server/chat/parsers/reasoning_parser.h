#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "server/chat/chat_format.h"
#include "server/chat/parsers/marker_matcher.h"

namespace caravan {

// Separates a reasoning block at the start of a stream of text from the content that follows it.
// The markers and the line feeds next to them are removed. The result does not depend on the
// chunking.
class ReasoningParser {
 public:
  enum class State : uint8_t {
    kBeforeBlock,  // The text may start with a block, or may have none.
    kBlockStart,   // Directly after the start marker.
    kInBlock,
    kAfterBlock,  // In the separator.
    kContent,
  };

  // `format` must outlive the parser. `initial_state` is the state at the end of the prompt.
  ReasoningParser(const ReasoningFormat& format, State initial_state)
      : format_(&format), state_(initial_state), end_matcher_({format.end_marker}) {}

  // Each function appends to `reasoning` and `content`.
  void ConsumeText(absl::string_view input, std::string& reasoning, std::string& content);
  void Flush(std::string& reasoning, std::string& content);

  bool is_in_block() const { return state_ == State::kBlockStart || state_ == State::kInBlock; }
  int64_t CountBufferBytes() const { return buffer_.capacity(); }

 private:
  void ConsumeByteBeforeBlock(char byte, std::string& content);
  void ConsumeBlockByte(char byte, std::string& reasoning);

  const ReasoningFormat* format_;
  State state_;
  MarkerMatcher end_matcher_;
  // Before the block, whitespace and a prefix of the start marker. In the block, line feeds.
  std::string buffer_;
  size_t num_matched_bytes_ = 0;  // Of the start marker, and then of the separator.
};

}  // namespace caravan
