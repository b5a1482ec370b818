#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace caravan {

// Counts of rejected or cancelled calls, by reason. Any thread may increment them.
struct RejectionCounters {
  // Call once for each call's final status, unless the call stalled.
  void RecordStatus(const absl::Status& status) {
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status))
      ++unauthenticated_count;
    if (absl::IsInvalidArgument(status) || absl::IsUnimplemented(status) ||
        absl::IsNotFound(status) || absl::IsFailedPrecondition(status))
      ++invalid_count;
    if (absl::IsResourceExhausted(status)) ++over_limit_count;
  }

  std::atomic<int64_t> unauthenticated_count = 0;
  std::atomic<int64_t> invalid_count = 0;
  std::atomic<int64_t> over_limit_count = 0;
  std::atomic<int64_t> stalled_count = 0;
};

}  // namespace caravan
