#include "server/chat/parsers/tool_call_parser.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/chat/parsers/tool_call_payload.h"

namespace caravan {
namespace {

// A name, an id and their markers.
constexpr size_t kMaxCallHeaderBytes = kMaxToolNameLength + 64;

MarkerMatcher CreateCallMarkerMatcher(ToolCallFormat format) {
  const auto [start_markers, end_marker] = GetToolCallMarkers(format);
  std::vector<absl::string_view> markers(std::from_range, start_markers);
  if (!end_marker.empty()) markers.push_back(end_marker);
  return MarkerMatcher(std::move(markers));
}

}  // namespace

ToolCallParser::ToolCallParser(ToolCallFormat format, std::span<const std::string> tool_names,
                               bool stop_after_call)
    : format_(format),
      tool_names_(tool_names),
      stop_after_call_(stop_after_call),
      marker_matcher_(CreateCallMarkerMatcher(format)) {}

void ToolCallParser::ConsumeText(absl::string_view input, std::string& text,
                                 std::vector<ToolCall>& calls) {
  for (const char byte : input) {
    if (state_ == State::kStopped) return;
    if (state_ != State::kText) {
      if (state_ == State::kHeader ? ConsumeHeaderByte(byte)
                                   : ConsumeValueByte(byte, text, calls)) {
        continue;
      }
      EmitCallAsText(text);
    }
    ConsumeTextByte(byte, text);
  }
}

void ToolCallParser::Flush(std::string& text) {
  if (state_ == State::kHeader || state_ == State::kValue) EmitCallAsText(text);
  EmitText(marker_matcher_.TakeBufferedText(), text);
  if (!follows_call_) text += std::exchange(separator_, {});
}

void ToolCallParser::ConsumeTextByte(char byte, std::string& text) {
  const bool is_llama = format_ == ToolCallFormat::kLlama3;
  const bool allows_unmarked_call = follows_call_ || (is_llama && !has_text_);
  if (allows_unmarked_call && !marker_matcher_.has_buffered_text() &&
      (byte == '{' || (is_llama && byte == '['))) {
    StartCall(/*start_marker=*/"");
    return StartValue(byte);
  }
  std::string released_text;
  const absl::string_view marker = marker_matcher_.ConsumeByte(byte, released_text);
  EmitText(released_text, text);
  if (marker.empty()) return;
  if (marker != GetToolCallMarkers(format_).end_marker) return StartCall(marker);
  if (follows_call_) return separator_.clear();
  EmitText(marker, text);
}

bool ToolCallParser::ConsumeHeaderByte(char byte) {
  const bool has_name = !absl::StripAsciiWhitespace(call_text_).empty();
  if (byte == '{' || byte == (has_name ? '(' : '[')) {
    StartValue(byte);
    return true;
  }
  const bool is_valid =
      absl::ascii_isspace(byte) || IsToolNameCharacter(byte) || absl::StrContains("[]>", byte);
  if (!is_valid || call_text_.size() == kMaxCallHeaderBytes) return false;
  call_text_.push_back(byte);
  return true;
}

bool ToolCallParser::ConsumeValueByte(char byte, std::string& text, std::vector<ToolCall>& calls) {
  const BracketScanner::Result result = scanner_.ConsumeByte(byte);
  if (result == BracketScanner::Result::kInvalid) return false;
  call_text_.push_back(byte);
  if (result == BracketScanner::Result::kComplete && !FinishCall(calls)) EmitCallAsText(text);
  return true;
}

void ToolCallParser::StartCall(absl::string_view start_marker) {
  state_ = State::kHeader;
  start_marker_ = start_marker;
}

void ToolCallParser::StartValue(char opening_bracket) {
  state_ = State::kValue;
  header_size_ = call_text_.size();
  call_text_.push_back(opening_bracket);
  scanner_ = {};
  scanner_.ConsumeByte(opening_bracket);
}

bool ToolCallParser::FinishCall(std::vector<ToolCall>& calls) {
  const absl::string_view call_text = call_text_;
  std::vector<ToolCall> new_calls = ParseToolCallPayload(
      start_marker_, call_text.substr(0, header_size_), call_text.substr(header_size_));
  const auto is_accepted = [&](const ToolCall& call) {
    return !start_marker_.empty() || std::ranges::binary_search(tool_names_, call.name);
  };
  if (new_calls.empty() || !std::ranges::all_of(new_calls, is_accepted)) return false;

  if (stop_after_call_) new_calls.resize(1);
  std::ranges::move(new_calls, std::back_inserter(calls));
  state_ = stop_after_call_ ? State::kStopped : State::kText;
  follows_call_ = true;
  separator_.clear();
  call_text_.clear();
  return true;
}

void ToolCallParser::EmitCallAsText(std::string& text) {
  state_ = State::kText;
  EmitText(start_marker_, text);
  EmitText(call_text_, text);
  call_text_.clear();
}

void ToolCallParser::EmitText(absl::string_view bytes, std::string& text) {
  for (const char byte : bytes) {
    separator_.push_back(byte);
    if (absl::ascii_isspace(byte) || (follows_call_ && (byte == ';' || byte == ','))) continue;
    text += separator_;
    separator_.clear();
    has_text_ = true;
    follows_call_ = false;
  }
}

}  // namespace caravan
