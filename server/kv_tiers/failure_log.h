#pragma once

#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "base/spdlog.h"
#include "base/text.h"

namespace caravan {

// Logs the failures of one operation of a tier, which would otherwise repeat for every request.
// The metrics count all of them. Thread-safe.
class FailureLog {
 public:
  explicit FailureLog(std::string summary) : summary_(std::move(summary)) {}

  void LogFailure(const absl::Status& status) {
    constexpr absl::Duration kMinInterval = absl::Seconds(10);
    const absl::Time now = GetMonotonicTime();
    const std::scoped_lock lock(mutex_);
    if (now < last_log_time_ + kMinInterval) return;
    last_log_time_ = now;
    spdlog::warn("{}: {}", summary_, EscapeControlCharacters(status.message()));
  }

 private:
  const std::string summary_;
  std::mutex mutex_;
  absl::Time last_log_time_ = absl::InfinitePast();
};

}  // namespace caravan
