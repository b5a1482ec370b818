#include "cli/bench/metrics.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace caravan {
namespace {

double ToMilliseconds(SteadyClock::duration duration) { return 1000 * ToSeconds(duration); }

}  // namespace

BenchmarkMetrics ComputeBenchmarkMetrics(const std::vector<RequestTrace>& traces,
                                         double duration_seconds) {
  std::vector<double> ttft_samples_ms;
  std::vector<double> itl_samples_ms;
  double num_prompt_tokens = 0;
  std::optional<double> num_cached_tokens;
  double num_output_tokens = 0;
  for (const RequestTrace& trace : traces) {
    num_prompt_tokens += trace.num_prompt_tokens;
    if (trace.num_cached_tokens) {
      num_cached_tokens = num_cached_tokens.value_or(0) + *trace.num_cached_tokens;
    }
    num_output_tokens += trace.num_output_tokens;
    if (trace.chunks.empty()) continue;
    ttft_samples_ms.push_back(ToMilliseconds(trace.chunks[0].arrival_time - trace.start_time));
    for (int i = 1; i < trace.chunks.size(); ++i) {
      const auto [arrival_time, num_tokens] = trace.chunks[i];
      const double interval_ms = ToMilliseconds(arrival_time - trace.chunks[i - 1].arrival_time);
      itl_samples_ms.insert(itl_samples_ms.end(), num_tokens, interval_ms / num_tokens);
    }
  }
  return {.output_tokens_per_second = num_output_tokens / duration_seconds,
          .prompt_tokens_per_second =
              num_prompt_tokens > 0 ? num_prompt_tokens / duration_seconds : NAN,
          .ttft_p50_ms = ComputePercentile(ttft_samples_ms, 50),
          .ttft_p99_ms = ComputePercentile(ttft_samples_ms, 99),
          .itl_p50_ms = ComputePercentile(itl_samples_ms, 50),
          .itl_p99_ms = ComputePercentile(itl_samples_ms, 99),
          .num_prompt_tokens = num_prompt_tokens,
          .num_cached_tokens = num_cached_tokens.value_or(NAN),
          .num_output_tokens = num_output_tokens,
          .duration_seconds = duration_seconds};
}

double ComputePercentile(std::vector<double> values, double percentile) {
  if (values.empty()) return NAN;
  std::ranges::sort(values);
  const double rank = percentile / 100 * static_cast<double>(values.size() - 1);
  const double lower_rank = std::floor(rank);
  return std::lerp(values[static_cast<size_t>(lower_rank)],
                   values[static_cast<size_t>(std::ceil(rank))], rank - lower_rank);
}

}  // namespace caravan
