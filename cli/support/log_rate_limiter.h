#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace caravan {

// Admits one message per interval from each source location, so that a frequent message cannot
// suppress a different one. Thread-safe.
class LogRateLimiter {
 public:
  explicit LogRateLimiter(absl::Duration interval) : interval_(interval) {}

  // Returns nullopt to suppress the message. Otherwise returns the number of messages from this
  // location that were suppressed since the last admitted one.
  std::optional<int64_t> AdmitMessage(absl::string_view file, int line, absl::Time now) {
    const std::scoped_lock lock(mutex_);
    LocationState& state = state_by_location_[{std::string(file), line}];
    if (now < state.next_admission_time) {
      ++state.num_suppressed_messages;
      return std::nullopt;
    }
    state.next_admission_time = now + interval_;
    return std::exchange(state.num_suppressed_messages, 0);
  }

 private:
  struct LocationState {
    absl::Time next_admission_time = absl::InfinitePast();
    int64_t num_suppressed_messages = 0;
  };

  const absl::Duration interval_;
  std::mutex mutex_;
  std::map<std::pair<std::string, int>, LocationState> state_by_location_;
};

}  // namespace caravan
