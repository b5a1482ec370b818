#pragma once

// The results of a request. proto/caravan/v1/inference.proto documents the fields.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/batch.h"
#include "scheduler/scheduler_output.h"
#include "scheduler/stats.h"
#include "server/chat/chat_request.h"

namespace caravan {

struct GeneratedToken {
  int sequence_index;
  SampleResult sample;
  // May lag behind the tokens: an incomplete character or a prefix of a stop string or of a marker
  // is buffered.
  std::string text;
  FinishReason finish_reason;
  std::optional<absl::Duration> inter_token_latency;  // Unset for a sequence's first token.

  // Only for a request with `messages`. `reasoning` precedes `text`. Each tool call is complete.
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
};

struct Usage {
  int num_prompt_tokens = 0;
  int num_cached_tokens = 0;
  int num_output_tokens = 0;
  int num_reasoning_tokens = 0;
};

struct RequestOutput {
  // New since the previous output. All of prompt_logprobs arrives with the first token.
  std::vector<SampleResult> prompt_logprobs;
  std::vector<GeneratedToken> tokens;

  std::string tenant;

  // Cumulative.
  Usage usage;
  RequestTiming timing;
  std::optional<WaitReason> wait_reason;  // Unset if the request did not wait for admission.
  int num_pauses = 0;

  int64_t parser_buffer_bytes = 0;  // The heap memory of text that is not yet in any output.

  // Set in the last output, which every request receives. If OK, `tokens` is not empty, except
  // for a request that only scores its prompt.
  std::optional<absl::Status> final_status;
  absl::Time end_time;  // Set with `final_status`.
};

// Called on the output thread, which all requests share, so it must not block.
using OutputCallback = std::function<void(const RequestOutput&)>;

}  // namespace caravan
