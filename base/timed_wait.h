#pragma once

#include <pthread.h>

#include <cerrno>
#include <condition_variable>
#include <ctime>
#include <mutex>

#include "absl/time/time.h"

namespace caravan {

// Waits until `predicate` is true or GetMonotonicTime() reaches `deadline`, which may be infinite.
// Returns the predicate's value. std::condition_variable's own timed waits use the system clock in
// a libstdc++ that was configured without pthread_cond_clockwait, and Abseil's always do.
template <typename Predicate>
bool WaitUntilDeadline(std::condition_variable& condition, std::unique_lock<std::mutex>& lock,
                       absl::Time deadline, Predicate predicate) {
  const timespec deadline_timespec = absl::ToTimespec(deadline);
  while (!predicate()) {
    if (deadline == absl::InfiniteFuture()) {
      condition.wait(lock);
    } else if (pthread_cond_clockwait(condition.native_handle(), lock.mutex()->native_handle(),
                                      CLOCK_MONOTONIC, &deadline_timespec) == ETIMEDOUT) {
      return predicate();
    }
  }
  return true;
}

}  // namespace caravan
