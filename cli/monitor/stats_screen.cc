#include "cli/monitor/stats_screen.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "cli/monitor/bottleneck.h"
#include "cli/support/time_util.h"

namespace caravan {
namespace {

constexpr std::array<absl::string_view, kNumBottlenecks> kBottleneckLabels = {
    "a batch slot",  "the token budget", "the prompt chunk",       "blocks that are reserved",
    "blocks in use", "a shared prompt",  "blocks that are loading"};

template <typename... Args>
std::string FormatLabeledLine(absl::string_view label, const absl::FormatSpec<Args...>& format,
                              const Args&... args) {
  return absl::StrFormat("  %-10s %s\n", label, absl::StrFormat(format, args...));
}

double DivideOrZero(double numerator, double denominator) {
  return denominator > 0 ? numerator / denominator : 0;
}

// Each segment is a fill character and its amount, out of `capacity`.
std::string FormatUsageBar(int capacity, std::initializer_list<std::pair<char, int>> segments) {
  constexpr int kWidth = 20;
  std::string bar;
  int cumulative_amount = 0;
  for (const auto& [fill_character, amount] : segments) {
    cumulative_amount += amount;
    const int width = std::lround(kWidth * DivideOrZero(cumulative_amount, capacity));
    bar.resize(std::clamp(width, 0, kWidth), fill_character);
  }
  bar.resize(kWidth, '.');
  return absl::StrCat("[", bar, "]");
}

std::string FormatWaitingQueue(const v1::ServerSettings& settings,
                               const v1::IterationStats& stats) {
  const std::array<int, kNumBottlenecks> waiting_counts = CountWaitingByBottleneck(stats, settings);
  std::vector<std::string> entries;
  for (int i = 0; i < kNumBottlenecks; ++i) {
    if (waiting_counts[i] == 0) continue;
    entries.push_back(absl::StrCat(waiting_counts[i], " for ", kBottleneckLabels[i]));
  }
  if (entries.empty()) return "none";
  const int num_paused = stats.paused_sequences();
  return absl::StrCat(absl::StrJoin(entries, ", "),
                      num_paused > 0 ? absl::StrCat("; ", num_paused, " of them paused") : "");
}

std::string FormatMemoryUsage(const v1::MemoryStats& memory) {
  std::string text = absl::StrFormat("%d MiB resident", memory.cpu_bytes() >> 20);
  if (memory.gpu_bytes() > 0) {
    absl::StrAppendFormat(&text, ", %d MiB on the GPU, %d MiB pinned", memory.gpu_bytes() >> 20,
                          memory.pinned_bytes() >> 20);
  }
  return text;
}

std::string FormatLoadStats(const v1::LoadStats& loads) {
  return absl::StrFormat("%d loaded; %d loads failed, %d timed out", loads.loaded_blocks(),
                         loads.failed_loads(), loads.timed_out_loads());
}

std::string FormatLatestIteration(const v1::ServerSettings& settings,
                                  const v1::IterationStats& stats) {
  const v1::KvCacheStats& cache = stats.kv_cache();
  const v1::TierStats& device = cache.device();
  const v1::TierStats& host = cache.host();
  std::string text = absl::StrCat(
      FormatLabeledLine("Requests", "%d active", stats.active_requests()),
      FormatLabeledLine("Batch", "%s %d of %d sequences running",
                        FormatUsageBar(stats.max_batch_size(), {{'#', stats.running_sequences()}}),
                        stats.running_sequences(), stats.max_batch_size()),
      FormatLabeledLine("Waiting", "%s", FormatWaitingQueue(settings, stats)),
      FormatLabeledLine("KV blocks", "%s %d of %d used (#), %d reserved (+)",
                        FormatUsageBar(device.max_blocks(), {{'#', device.used_blocks()},
                                                             {'+', cache.reserved_blocks()}}),
                        device.used_blocks(), device.max_blocks(), cache.reserved_blocks()),
      FormatLabeledLine("Cached",
                        "%d free blocks can be reused; %.1f%% of prompt tokens hit since start-up",
                        device.cached_blocks(), 100 * cache.hit_rate()));
  if (host.max_blocks() > 0) {
    const int num_occupied_blocks = host.used_blocks() + host.cached_blocks();
    text += FormatLabeledLine("Host tier", "%s %d of %d; %d offloaded, %d onboarded",
                              FormatUsageBar(host.max_blocks(), {{'#', num_occupied_blocks}}),
                              num_occupied_blocks, host.max_blocks(), cache.offloaded_blocks(),
                              cache.onboarded_blocks());
  }
  if (const v1::TierStats& disk = cache.disk(); disk.max_blocks() > 0) {
    text += FormatLabeledLine("Disk tier", "%s %d of %d; %d written, %s",
                              FormatUsageBar(disk.max_blocks(), {{'#', disk.cached_blocks()}}),
                              disk.cached_blocks(), disk.max_blocks(), cache.disk_written_blocks(),
                              FormatLoadStats(cache.disk_loads()));
  }
  if (cache.peer_loads().ByteSizeLong() > 0) {
    text += FormatLabeledLine("Peers", "%s", FormatLoadStats(cache.peer_loads()));
  }
  return text + FormatLabeledLine("Memory", "%s", FormatMemoryUsage(stats.memory()));
}

std::string FormatWindowSummary(const v1::ServerSettings& settings, const WindowSummary& summary) {
  const v1::Totals& totals = summary.totals;
  const auto compute_rate = [&](int64_t count) {
    return DivideOrZero(count, summary.duration_seconds);
  };
  return absl::StrCat(
      FormatLabeledLine("Requests", "%d arrived, %d ended; %d pauses", totals.new_requests(),
                        totals.completed_requests(), totals.pauses()),
      FormatLabeledLine("Steps", "%d, which took %.0f%% of the time", totals.steps(),
                        100 * DivideOrZero(summary.busy_seconds, summary.duration_seconds)),
      FormatLabeledLine("Mean step", "%.1f ms, %.1f sequences, %.0f of %d tokens",
                        1000 * DivideOrZero(summary.busy_seconds, totals.steps()),
                        summary.mean_scheduled_sequences,
                        DivideOrZero(totals.computed_tokens(), totals.steps()),
                        settings.max_num_tokens()),
      FormatLabeledLine("Tokens/s", "%.0f generated, %.0f of context, %.0f recomputed",
                        compute_rate(totals.generated_tokens()),
                        compute_rate(summary.num_context_tokens),
                        compute_rate(totals.recomputed_tokens())),
      FormatLabeledLine("Drafts", "%d of %d tokens accepted", totals.accepted_tokens(),
                        totals.drafted_tokens()),
      FormatLabeledLine("Cache hits", "%d of %d prompt tokens", summary.num_hit_tokens,
                        summary.num_queried_tokens));
}

}  // namespace

std::string FormatStatsScreen(const v1::ServerSettings& settings, const StatsWindow& window,
                              absl::Time now) {
  const v1::IterationStats& stats = window.latest_record();
  const WindowSummary summary = window.ComputeSummary(settings, now);

  std::string screen = absl::StrFormat(
      "%s on %s\n%s, blocks of %d tokens\n\nAfter iteration %d",
      EscapeControlCharacters(settings.model()), settings.device(),
      absl::StripPrefix(v1::SchedulerPolicy_Name(settings.scheduler_policy()), "SCHEDULER_POLICY_"),
      settings.tokens_per_block(), stats.iteration());
  const absl::Duration record_age = now - ToAbslTime(stats.time());
  if (stats.active_requests() > 0 && record_age > StatsWindow::kDuration) {
    absl::StrAppendFormat(&screen, "; the in-flight step has run for %d s",
                          absl::ToInt64Seconds(record_age));
  }
  absl::StrAppendFormat(&screen, "\n%s\nOver the last %.1f s\n%s\nBottleneck: %s\n",
                        FormatLatestIteration(settings, stats), summary.duration_seconds,
                        FormatWindowSummary(settings, summary),
                        DiagnoseBottleneck(settings, summary));
  return screen;
}

}  // namespace caravan
