#pragma once

#include <vector>

#include "cli/bench/request_trace.h"

namespace caravan {

// TTFT is the time to first token, and ITL is the inter-token latency. A metric that could not be
// measured is NaN. Counts are doubles so that they can be NaN, or the median of several runs.
struct BenchmarkMetrics {
  double output_tokens_per_second;
  double prompt_tokens_per_second;
  double ttft_p50_ms;
  double ttft_p99_ms;
  double itl_p50_ms;
  double itl_p99_ms;
  double num_prompt_tokens;
  double num_cached_tokens;
  double num_output_tokens;
  double duration_seconds;
};

// A chunk of n tokens contributes n equal ITL samples.
BenchmarkMetrics ComputeBenchmarkMetrics(const std::vector<RequestTrace>& traces,
                                         double duration_seconds);

// Interpolates linearly between the two nearest ranks. Returns NaN if `values` is empty.
double ComputePercentile(std::vector<double> values, double percentile);

}  // namespace caravan
