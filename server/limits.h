#pragma once

// The limits that are not configurable, which docs/security.md lists, and their checks.

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/status.h"

namespace caravan {

inline constexpr int kMaxMessageBytes = 4 << 20;
inline constexpr int kMaxTextBytes = 2 << 20;
inline constexpr int kMaxDetokenizedTokens = 1 << 19;
inline constexpr int kMaxMessages = 16'384;
inline constexpr int kMaxTools = 512;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxRetentionRanges = 64;
inline constexpr int kMaxListSize = 1024;
inline constexpr int kMaxStringBytes = 1024;
inline constexpr int kMaxSubscribers = 256;  // Per tenant.

// Buffered tokens and log-probabilities per call. It bounds the size of one response message.
inline constexpr int kMaxUnsentEntries = 4'000'000;

inline absl::Status CheckFieldSize(absl::string_view field, size_t size, size_t max_size,
                                   absl::string_view unit) {
  if (size <= max_size) return absl::OkStatus();
  return InvalidArgument("%s has %d %s, but the limit is %d", field, size, unit, max_size);
}

// Called before each large allocation, with an upper bound on the caller's total bytes after it. An
// error fails the validation. A null reserver imposes no limit.
using MemoryReserver = std::function<absl::Status(int64_t num_bytes)>;

inline absl::Status ReserveBytes(const MemoryReserver& reserve_memory, int64_t num_bytes) {
  return reserve_memory ? reserve_memory(num_bytes) : absl::OkStatus();
}

}  // namespace caravan
