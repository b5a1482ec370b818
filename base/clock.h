#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "absl/time/time.h"

namespace caravan {

// The clock for every timeout and duration. Setting the system time does not affect it. Its epoch
// is arbitrary, so pass a value through ToWallTime before reporting it as a timestamp.
inline absl::Time GetMonotonicTime() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

// Converts a value of GetMonotonicTime(). Equal arguments give equal results until the system time
// is set.
inline absl::Time ToWallTime(absl::Time monotonic_time) {
  using std::chrono::steady_clock;
  static std::atomic<std::chrono::nanoseconds> clock_offset;
  const auto steady_before = steady_clock::now().time_since_epoch();
  const auto wall_time = std::chrono::system_clock::now().time_since_epoch();
  const auto steady_after = steady_clock::now().time_since_epoch();
  // The true offset is in this interval, so `clock_offset` changes only if it is outside.
  const std::chrono::nanoseconds offset =
      std::clamp(clock_offset.load(), wall_time - steady_after, wall_time - steady_before);
  clock_offset = offset;
  return monotonic_time + absl::FromChrono(offset);
}

}  // namespace caravan
