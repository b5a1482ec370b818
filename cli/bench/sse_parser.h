#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "cli/bench/request_trace.h"

namespace caravan {

// Incrementally parses the server-sent events (SSE) of one OpenAI completion into a trace.
class CompletionSseParser {
 public:
  explicit CompletionSseParser(RequestTrace& trace) : trace_(trace) {}

  // Parses the next bytes of the response body, which may be split at any offset. Returns the
  // number of tokens in the events that these bytes complete.
  int ParseBytes(absl::string_view bytes);

  // Call after the body has ended.
  absl::Status GetFinalStatus() const;

 private:
  void ParseLine(absl::string_view line);
  absl::Status ParseEvent(absl::string_view data);

  RequestTrace& trace_;
  std::string line_buffer_;
  std::string event_data_;
  int num_received_tokens_ = 0;
  // True while every event with a choice has had a cumulative usage.completion_tokens.
  bool has_continuous_usage_ = true;
  bool has_finish_reason_ = false;
  absl::Status first_error_;
};

}  // namespace caravan
