#pragma once

// The metrics that IterationStats does not provide. prometheus-cpp's histograms and families have
// mutexes that a scrape locks, so these are plain atomics, which any thread may read.

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/stats.h"
#include "server/access/rejection_counters.h"
#include "server/engine/request_output.h"
#include "server/kv_events/counters.h"
#include "server/metrics/tenant_counters.h"

namespace caravan {

// Five bounds per decade in the range of step times and times to first token.
inline constexpr std::array kLatencyBoundsSeconds = {
    0.0005, 0.001, 0.0015, 0.0025, 0.004, 0.006, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1,   0.15,
    0.25,   0.4,   0.6,    1.0,    1.5,   2.5,   4.0,  6.0,   10.0,  30.0, 60.0, 120.0, 300.0};

inline constexpr auto kEndToEndBoundsSeconds =
    std::to_array<double>({0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,   1.5, 2.5, 4,
                           6,    10,    15,   25,  40,   60,  120, 300, 900, 3600});

inline constexpr auto kLengthBoundsTokens = std::to_array<double>(
    {1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6});

struct Histogram {
  explicit Histogram(std::span<const double> upper_bounds)
      : upper_bounds(upper_bounds), bucket_counts(upper_bounds.size() + 1) {}

  void ObserveValue(double value);
  void ObserveDuration(absl::Duration duration) { ObserveValue(absl::ToDoubleSeconds(duration)); }

  const std::span<const double> upper_bounds;
  std::vector<std::atomic<uint64_t>> bucket_counts;  // Not cumulative. The last bucket is +Inf.
  std::atomic<double> sum = 0;
};

// Counts of finished requests, by the finish reason of the last sequence to finish.
struct FinishReasonCounters {
  std::atomic<int64_t> stop_count = 0;
  std::atomic<int64_t> length_count = 0;
  std::atomic<int64_t> cancelled_count = 0;
  std::atomic<int64_t> error_count = 0;
};

struct MetricsRecorder {
  void RecordOutput(const RequestOutput& output);
  void RecordIteration(const IterationStats& stats);

  // These four are recorded at a request's first token.
  std::atomic<int64_t> num_prompt_tokens = 0;
  std::atomic<int64_t> num_cached_prompt_tokens = 0;
  Histogram queue_time{kLatencyBoundsSeconds};
  Histogram time_to_first_token{kLatencyBoundsSeconds};

  // These three are recorded when a request succeeds.
  Histogram end_to_end_latency{kEndToEndBoundsSeconds};
  Histogram prompt_length{kLengthBoundsTokens};
  Histogram output_length{kLengthBoundsTokens};

  Histogram time_between_tokens{kLatencyBoundsSeconds};
  Histogram step_time{kLatencyBoundsSeconds};
  FinishReasonCounters finished_requests;
  RejectionCounters rejected_calls;
  TenantCounters tenant_counters;
  KvEventCounters kv_events;
};

}  // namespace caravan
