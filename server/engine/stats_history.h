#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "scheduler/stats.h"

namespace caravan {

// A ring buffer of the last kCapacity iterations. Each reader keeps its own cursor, so readers add
// no state here. Thread-safe.
class StatsHistory {
 public:
  static constexpr int kCapacity = 1024;

  // `initial_stats` is iteration 0.
  explicit StatsHistory(const IterationStats& initial_stats) : ring_(kCapacity, initial_stats) {}

  // Requires stats.iteration == GetLatest().iteration + 1.
  void Append(const IterationStats& stats);

  IterationStats GetLatest() const;

  // Returns the oldest retained record that is later than `iteration`, if any.
  std::optional<IterationStats> GetNextAfter(int64_t iteration) const;

 private:
  mutable std::mutex mutex_;
  std::vector<IterationStats> ring_;
  int64_t latest_iteration_ = 0;
};

}  // namespace caravan
