#pragma once

#include <chrono>

#include "absl/time/time.h"
#include "google/protobuf/timestamp.pb.h"

namespace caravan {

using SteadyClock = std::chrono::steady_clock;

inline double ToSeconds(SteadyClock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline absl::Time ToAbslTime(const google::protobuf::Timestamp& timestamp) {
  return absl::FromUnixSeconds(timestamp.seconds()) + absl::Nanoseconds(timestamp.nanos());
}

}  // namespace caravan
