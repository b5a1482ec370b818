#include "server/engine/stats_history.h"

#include <algorithm>

namespace caravan {

void StatsHistory::Append(const IterationStats& stats) {
  const std::scoped_lock lock(mutex_);
  latest_iteration_ = stats.iteration;
  ring_[latest_iteration_ % kCapacity] = stats;
}

IterationStats StatsHistory::GetLatest() const {
  const std::scoped_lock lock(mutex_);
  return ring_[latest_iteration_ % kCapacity];
}

std::optional<IterationStats> StatsHistory::GetNextAfter(int64_t iteration) const {
  const std::scoped_lock lock(mutex_);
  if (iteration >= latest_iteration_) return std::nullopt;
  const int64_t oldest_iteration = std::max<int64_t>(0, latest_iteration_ - kCapacity + 1);
  return ring_[std::max(iteration + 1, oldest_iteration) % kCapacity];
}

}  // namespace caravan
