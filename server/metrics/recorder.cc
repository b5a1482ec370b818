#include "server/metrics/recorder.h"

#include <algorithm>
#include <memory>

namespace caravan {

void Histogram::ObserveValue(double value) {
  ++bucket_counts[std::ranges::lower_bound(upper_bounds, value) - upper_bounds.begin()];
  sum += value;
}

void MetricsRecorder::RecordOutput(const RequestOutput& output) {
  const RequestTiming& timing = output.timing;
  const Usage& usage = output.usage;
  const std::shared_ptr<TokenCounters> tenant_tokens = tenant_counters.FindCounters(output.tenant);
  tenant_tokens->num_generated_tokens += std::ssize(output.tokens);
  const bool has_first_token =
      !output.tokens.empty() && output.tokens.size() == usage.num_output_tokens;
  if (has_first_token) {
    num_prompt_tokens += usage.num_prompt_tokens;
    num_cached_prompt_tokens += usage.num_cached_tokens;
    tenant_tokens->num_prompt_tokens += usage.num_prompt_tokens;
    tenant_tokens->num_cached_prompt_tokens += usage.num_cached_tokens;
    queue_time.ObserveDuration(*timing.first_scheduled_time - timing.arrival_time);
    time_to_first_token.ObserveDuration(*timing.first_token_time - timing.arrival_time);
  }
  for (const GeneratedToken& token : output.tokens) {
    if (token.inter_token_latency) time_between_tokens.ObserveDuration(*token.inter_token_latency);
  }

  if (!output.final_status) return;
  if (output.final_status->ok()) {
    end_to_end_latency.ObserveDuration(output.end_time - timing.arrival_time);
    prompt_length.ObserveValue(usage.num_prompt_tokens);
    output_length.ObserveValue(usage.num_output_tokens);
    const bool is_stop = output.tokens.back().finish_reason != FinishReason::kLength;
    ++(is_stop ? finished_requests.stop_count : finished_requests.length_count);
  } else {
    const bool is_cancelled = absl::IsCancelled(*output.final_status);
    ++(is_cancelled ? finished_requests.cancelled_count : finished_requests.error_count);
  }
}

void MetricsRecorder::RecordIteration(const IterationStats& stats) {
  if (stats.step.num_sequences() > 0) step_time.ObserveDuration(stats.latency);
}

}  // namespace caravan
