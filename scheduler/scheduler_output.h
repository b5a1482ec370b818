#pragma once

// The messages between the scheduler and the output processor, which run on different threads.

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/batch.h"
#include "scheduler/request_params.h"
#include "scheduler/stats.h"

namespace caravan {

// Only the output processor reports kToolCalls.
enum class FinishReason { kNone, kStop, kLength, kToolCalls };

// Request events since the previous SchedulerOutput. For any one request, they occurred in the
// order of the vectors, except that `pauses` is unordered. Times are values of GetMonotonicTime().
struct SchedulerOutput {
  struct FirstAdmission {
    RequestId request_id;
    int num_cached_tokens;
    absl::Time time;
    // The most frequent reason among the steps that did not admit it. Unset if there were none.
    std::optional<WaitReason> wait_reason;
  };

  // One of the request's sequences was paused.
  struct Pause {
    RequestId request_id;
  };

  struct PromptLogprob {
    RequestId request_id;
    SampleResult sample;
  };

  struct Token {
    RequestId request_id;
    int sequence_index;
    // kStop means a stop token. The sequence also ends if sample.chosen.token is kNoToken.
    FinishReason finish_reason;
    absl::Time time;
    SampleResult sample;
  };

  struct Abort {
    RequestId request_id;
    absl::Status status;
    absl::Time time;
    std::optional<WaitReason> wait_reason;  // As in FirstAdmission; unset after an admission.
  };

  bool empty() const {
    return first_admissions.empty() && pauses.empty() && prompt_logprobs.empty() &&
           tokens.empty() && aborts.empty();
  }

  std::vector<FirstAdmission> first_admissions;
  std::vector<Pause> pauses;
  std::vector<PromptLogprob> prompt_logprobs;
  std::vector<Token> tokens;
  std::vector<Abort> aborts;
};

// The output processor's results for one SchedulerOutput. The scheduler may have run further steps
// by the time that it receives them.
struct OutputFeedback {
  struct StopStringMatch {
    RequestId request_id;
    int sequence_index;
    int num_output_tokens;  // Up to and including the token that completed the stop string.
  };

  bool empty() const {
    return stop_string_matches.empty() && failed_requests.empty() && num_confirmed_tokens == 0;
  }

  std::vector<StopStringMatch> stop_string_matches;
  std::vector<RequestId> failed_requests;
  // Tokens delivered for requests that have stop strings. The scheduler cannot count these as
  // generated when it samples them, because they may follow a match.
  int num_confirmed_tokens = 0;
};

}  // namespace caravan
