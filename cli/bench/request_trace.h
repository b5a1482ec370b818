#pragma once

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "cli/support/time_util.h"

namespace caravan {

// The timestamps, token counts and final status of one benchmark request.
struct RequestTrace {
  // A streamed message with at least one token.
  struct Chunk {
    SteadyClock::time_point arrival_time;
    int num_tokens;
  };

  SteadyClock::time_point start_time;
  std::vector<Chunk> chunks;
  int num_prompt_tokens = 0;
  std::optional<int> num_cached_tokens;  // Unset if the server does not report it.
  int num_output_tokens = 0;
  absl::Status status;
};

}  // namespace caravan
