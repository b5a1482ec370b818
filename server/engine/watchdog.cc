#include "server/engine/watchdog.h"

#include <condition_variable>
#include <mutex>
#include <optional>
#include <stop_token>
#include <utility>

#include "base/clock.h"
#include "base/timed_wait.h"

namespace caravan {
namespace {

// Returns false if `timeout` elapses first.
bool WaitForStopRequest(const std::stop_token& stop_token, absl::Duration timeout) {
  std::mutex mutex;
  std::condition_variable stop_requested;
  const std::stop_callback notify_waiter(stop_token, [&] {
    const std::scoped_lock lock(mutex);
    stop_requested.notify_one();
  });
  std::unique_lock lock(mutex);
  return WaitUntilDeadline(stop_requested, lock, GetMonotonicTime() + timeout,
                           [&] { return stop_token.stop_requested(); });
}

}  // namespace

// Counts consecutive polls without progress instead of elapsed time, so SIGSTOP does not trigger
// `on_hang`.
Watchdog::Watchdog(const Engine& engine, absl::Duration timeout, std::function<void()> on_hang)
    : thread_([&engine, timeout, on_hang = std::move(on_hang)](const std::stop_token& stop_token) {
        constexpr int kPollCount = 10;
        std::optional<int64_t> previous_loop_count;
        for (int num_stalled_polls = 0; num_stalled_polls < kPollCount;) {
          if (WaitForStopRequest(stop_token, timeout / kPollCount)) return;
          const std::optional<int64_t> loop_count = engine.GetLoopCount();
          const bool is_stalled = loop_count && loop_count == previous_loop_count;
          num_stalled_polls = is_stalled ? num_stalled_polls + 1 : 0;
          previous_loop_count = loop_count;
        }
        on_hang();
      }) {}

}  // namespace caravan
