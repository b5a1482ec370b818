#pragma once

#include <array>
#include <cstdint>
#include <deque>

#include "absl/time/time.h"
#include "caravan/v1/control.pb.h"

namespace caravan {

// The resource that a waiting sequence needs. These are the values of v1::WaitReason, except that
// the token budget is split into its two limits.
enum class Bottleneck {
  kBatchSize,
  kTokenBudget,
  kPromptChunk,
  kReservedBlocks,
  kFreeBlocks,
  kSharedPrefill,
  kBlockLoads,
};
inline constexpr int kNumBottlenecks = 7;

// Returns the number of waiting sequences in one iteration, indexed by Bottleneck.
std::array<int, kNumBottlenecks> CountWaitingByBottleneck(const v1::IterationStats& stats,
                                                          const v1::ServerSettings& settings);

// Iteration stats aggregated over a time window.
struct WindowSummary {
  double duration_seconds = 0;
  double busy_seconds = 0;
  double queued_seconds = 0;  // The part of busy_seconds with a non-empty waiting queue.

  // Indexed by Bottleneck. Each iteration with a non-empty queue has weight 1, divided among its
  // waiting sequences. Weighting by time would let long prefill steps dominate, and those always
  // exhaust the token budget first.
  std::array<double, kNumBottlenecks> bottleneck_weights = {};

  // Time-weighted means over busy_seconds.
  double mean_scheduled_sequences = 0;
  double mean_used_blocks = 0;
  double mean_reserved_blocks = 0;

  // Sums over the window.
  v1::Totals totals;
  int64_t num_context_tokens = 0;
  int64_t num_queried_tokens = 0;  // Prompt tokens of the requests that were first admitted.
  int64_t num_hit_tokens = 0;
};

// A sliding window over a stream of iteration stats, in bounded memory.
class StatsWindow {
 public:
  static constexpr absl::Duration kDuration = absl::Seconds(5);

  void AddRecord(v1::IterationStats stats);

  // Requires at least one record.
  const v1::IterationStats& latest_record() const { return records_.back(); }

  // Aggregates the window that ends at `now`, on the server's clock. While requests are active, the
  // window ends at the latest record instead, because the in-flight step can exceed kDuration.
  // Requires at least one record.
  WindowSummary ComputeSummary(const v1::ServerSettings& settings, absl::Time now) const;

 private:
  std::deque<v1::IterationStats> records_;  // Consecutive iterations.
};

}  // namespace caravan
