#include "cli/bench/sse_parser.h"

#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/status.h"

namespace caravan {
namespace {

std::optional<int> FindIntegerMember(const Json& object, absl::string_view key) {
  const Json& member = GetMemberOrNull(object, key);
  if (!member.is_number_integer()) return std::nullopt;
  return member.get<int>();
}

}  // namespace

int CompletionSseParser::ParseBytes(absl::string_view bytes) {
  const int num_previous_tokens = num_received_tokens_;
  for (size_t line_end = bytes.find('\n'); line_end != absl::string_view::npos;
       line_end = bytes.find('\n')) {
    absl::StrAppend(&line_buffer_, bytes.substr(0, line_end));
    ParseLine(absl::StripSuffix(line_buffer_, "\r"));
    line_buffer_.clear();
    bytes.remove_prefix(line_end + 1);
  }
  absl::StrAppend(&line_buffer_, bytes);
  return num_received_tokens_ - num_previous_tokens;
}

absl::Status CompletionSseParser::GetFinalStatus() const {
  RETURN_IF_ERROR(first_error_);
  if (!has_finish_reason_) return absl::DataLossError("the stream ended without a finish_reason");
  return absl::OkStatus();
}

void CompletionSseParser::ParseLine(absl::string_view line) {
  if (absl::ConsumePrefix(&line, "data:")) {
    absl::StrAppend(&event_data_, line, "\n");
  } else if (line.empty()) {
    const absl::string_view data = absl::StripAsciiWhitespace(event_data_);
    if (!data.empty() && data != "[DONE]") first_error_.Update(ParseEvent(data));
    event_data_.clear();
  }
}

absl::Status CompletionSseParser::ParseEvent(absl::string_view data) {
  const SteadyClock::time_point arrival_time = SteadyClock::now();
  const absl::StatusOr<Json> event = ParseJson(data);
  if (!event.ok()) return WithContext("an event in the stream", event.status());
  if (const Json& error = GetMemberOrNull(*event, "error"); !error.is_null()) {
    const Json& message = GetMemberOrNull(error, "message");
    return absl::UnknownError(message.is_string() ? message.get<std::string>() : error.dump());
  }

  const Json& usage = GetMemberOrNull(*event, "usage");
  const std::optional<int> num_completion_tokens = FindIntegerMember(usage, "completion_tokens");
  const Json& choices = GetMemberOrNull(*event, "choices");
  if (choices.is_array() && !choices.empty()) {
    const bool is_final = GetMemberOrNull(choices[0], "finish_reason").is_string();
    has_finish_reason_ |= is_final;
    // vLLM reports usage in every event. llama.cpp reports it only at the end, and sends one event
    // per token followed by an empty final event.
    has_continuous_usage_ &= num_completion_tokens.has_value();
    const auto* text = GetMemberOrNull(choices[0], "text").get_ptr<const std::string*>();
    const int num_estimated_tokens = is_final && (text == nullptr || text->empty()) ? 0 : 1;
    const int num_tokens = has_continuous_usage_ ? *num_completion_tokens - num_received_tokens_
                                                 : num_estimated_tokens;
    if (num_tokens > 0) {
      trace_.chunks.push_back({arrival_time, num_tokens});
      num_received_tokens_ += num_tokens;
      trace_.num_output_tokens += num_tokens;
    }
  }
  if (num_completion_tokens) {
    trace_.num_output_tokens = *num_completion_tokens;
    trace_.num_prompt_tokens = FindIntegerMember(usage, "prompt_tokens").value_or(0);
    trace_.num_cached_tokens =
        FindIntegerMember(GetMemberOrNull(usage, "prompt_tokens_details"), "cached_tokens");
  }
  return absl::OkStatus();
}

}  // namespace caravan
