#include "server/chat/parsers/reasoning_parser.h"

#include <utility>

#include "absl/strings/ascii.h"

namespace caravan {

void ReasoningParser::ConsumeText(absl::string_view input, std::string& reasoning,
                                  std::string& content) {
  for (const char byte : input) {
    if (state_ == State::kBeforeBlock) {
      ConsumeByteBeforeBlock(byte, content);
    } else if (is_in_block()) {
      ConsumeBlockByte(byte, reasoning);
    } else if (state_ == State::kAfterBlock && num_matched_bytes_ < format_->separator.size() &&
               byte == format_->separator[num_matched_bytes_]) {
      ++num_matched_bytes_;
    } else {
      state_ = State::kContent;
      content.push_back(byte);
    }
  }
}

void ReasoningParser::Flush(std::string& reasoning, std::string& content) {
  (is_in_block() ? reasoning : content) +=
      std::exchange(buffer_, {}) + end_matcher_.TakeBufferedText();
}

void ReasoningParser::ConsumeByteBeforeBlock(char byte, std::string& content) {
  buffer_.push_back(byte);
  if (num_matched_bytes_ == 0 && absl::ascii_isspace(byte)) return;
  if (byte != format_->start_marker[num_matched_bytes_]) {
    state_ = State::kContent;
    content += std::exchange(buffer_, {});
  } else if (++num_matched_bytes_ == format_->start_marker.size()) {
    state_ = State::kBlockStart;
    buffer_.clear();
  }
}

void ReasoningParser::ConsumeBlockByte(char byte, std::string& reasoning) {
  if (state_ == State::kBlockStart && byte == '\n') return;
  state_ = State::kInBlock;
  const bool is_block_end = !end_matcher_.ConsumeByte(byte, buffer_).empty();
  if (is_block_end) {
    state_ = State::kAfterBlock;
    num_matched_bytes_ = 0;
    buffer_.erase(buffer_.find_last_not_of('\n') + 1);
  }
  if (buffer_.ends_with('\n')) return;
  reasoning += buffer_;
  buffer_.clear();
}

}  // namespace caravan
