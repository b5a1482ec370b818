#include "cli/monitor/stats_window.h"

#include <algorithm>
#include <utility>

#include "cli/support/time_util.h"

namespace caravan {
namespace {

constexpr int kMaxRecords = 4096;

v1::Totals SubtractTotals(const v1::Totals& end_totals, const v1::Totals& start_totals) {
  v1::Totals totals;
  totals.set_steps(end_totals.steps() - start_totals.steps());
  totals.set_new_requests(end_totals.new_requests() - start_totals.new_requests());
  totals.set_completed_requests(end_totals.completed_requests() -
                                start_totals.completed_requests());
  totals.set_computed_tokens(end_totals.computed_tokens() - start_totals.computed_tokens());
  totals.set_recomputed_tokens(end_totals.recomputed_tokens() - start_totals.recomputed_tokens());
  totals.set_generated_tokens(end_totals.generated_tokens() - start_totals.generated_tokens());
  totals.set_drafted_tokens(end_totals.drafted_tokens() - start_totals.drafted_tokens());
  totals.set_accepted_tokens(end_totals.accepted_tokens() - start_totals.accepted_tokens());
  totals.set_pauses(end_totals.pauses() - start_totals.pauses());
  return totals;
}

void AccumulateIteration(const v1::IterationStats& stats, const v1::ServerSettings& settings,
                         WindowSummary& summary) {
  const double latency_seconds = stats.latency_seconds();
  if (latency_seconds <= 0) return;
  summary.busy_seconds += latency_seconds;
  summary.num_context_tokens += stats.context_tokens();
  const auto update_mean = [&](double& mean, int value) {
    mean += (value - mean) * latency_seconds / summary.busy_seconds;
  };
  update_mean(summary.mean_scheduled_sequences, stats.scheduled_sequences());
  update_mean(summary.mean_used_blocks, stats.kv_cache().device().used_blocks());
  update_mean(summary.mean_reserved_blocks, stats.kv_cache().reserved_blocks());

  if (stats.waiting_sequences() == 0) return;
  summary.queued_seconds += latency_seconds;
  const std::array<int, kNumBottlenecks> waiting_counts = CountWaitingByBottleneck(stats, settings);
  for (int i = 0; i < kNumBottlenecks; ++i) {
    summary.bottleneck_weights[i] +=
        static_cast<double>(waiting_counts[i]) / stats.waiting_sequences();
  }
}

}  // namespace

std::array<int, kNumBottlenecks> CountWaitingByBottleneck(const v1::IterationStats& stats,
                                                          const v1::ServerSettings& settings) {
  const v1::WaitingByReason& waiting = stats.waiting_by_reason();
  const bool limited_by_prompt_chunk =
      settings.has_max_prompt_chunk() && stats.generating_sequences() > 0 &&
      stats.context_tokens() + stats.generating_sequences() < settings.max_num_tokens();
  return {waiting.batch_full(),
          limited_by_prompt_chunk ? 0 : waiting.token_budget(),
          limited_by_prompt_chunk ? waiting.token_budget() : 0,
          waiting.blocks_reserved(),
          waiting.blocks_in_use(),
          waiting.prefix_computing(),
          waiting.blocks_loading()};
}

void StatsWindow::AddRecord(v1::IterationStats stats) {
  const bool clock_moved_back =
      !records_.empty() && ToAbslTime(stats.time()) < ToAbslTime(latest_record().time());
  if (stats.skipped_iterations() > 0 || clock_moved_back) records_.clear();
  records_.push_back(std::move(stats));
  if (records_.size() > kMaxRecords) records_.pop_front();
}

WindowSummary StatsWindow::ComputeSummary(const v1::ServerSettings& settings,
                                          absl::Time now) const {
  const v1::IterationStats& latest_stats = latest_record();
  const absl::Time latest_time = ToAbslTime(latest_stats.time());
  const absl::Time end_time =
      latest_stats.active_requests() > 0 ? latest_time : std::max(now, latest_time);
  absl::Time start_time = end_time - kDuration;
  const auto first_record =
      std::find_if(records_.begin() + 1, records_.end(),
                   [&](const auto& stats) { return ToAbslTime(stats.time()) > start_time; });
  // The record before the window has the cumulative counters at the window's start.
  const v1::IterationStats& baseline_stats = *(first_record - 1);
  if (first_record != records_.end()) {
    start_time = std::min(start_time, ToAbslTime(first_record->time()) -
                                          absl::Seconds(first_record->latency_seconds()));
  }
  start_time = std::max(start_time, ToAbslTime(baseline_stats.time()));

  WindowSummary summary = {.duration_seconds = absl::ToDoubleSeconds(end_time - start_time),
                           .totals = SubtractTotals(latest_stats.totals(), baseline_stats.totals()),
                           .num_queried_tokens = latest_stats.kv_cache().queried_tokens() -
                                                 baseline_stats.kv_cache().queried_tokens(),
                           .num_hit_tokens = latest_stats.kv_cache().hit_tokens() -
                                             baseline_stats.kv_cache().hit_tokens()};
  for (auto record = first_record; record != records_.end(); ++record) {
    AccumulateIteration(*record, settings, summary);
  }
  return summary;
}

}  // namespace caravan
