#pragma once

#include <atomic>
#include <cstdint>

namespace caravan {

// The ZeroMQ publisher's metrics, which any thread may read.
struct KvEventCounters {
  std::atomic<int64_t> batch_count = 0;
  std::atomic<int64_t> checkpoint_count = 0;
  std::atomic<int64_t> replay_request_count = 0;
  std::atomic<int64_t> snapshot_request_count = 0;
  std::atomic<int64_t> invalid_request_count = 0;
};

}  // namespace caravan
