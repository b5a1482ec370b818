#include "cli/monitor/bottleneck.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace caravan {
namespace {

// Bursty traffic causes some queueing and recomputation, so lower fractions are not reported.
constexpr double kQueuedTimeThreshold = 0.25;      // Fraction of the busy time.
constexpr double kRecomputedTokenThreshold = 0.1;  // Fraction of the computed tokens.

constexpr double kSaturationThreshold = 0.9;  // Busy fraction of the window.

std::string DescribeReservedBlocks(const v1::ServerSettings& settings,
                                   const WindowSummary& summary) {
  const bool reserves_max_tokens =
      settings.scheduler_policy() == v1::SCHEDULER_POLICY_GUARANTEED_NO_EVICT;
  return absl::StrFormat(
      "reserved KV blocks. On average requests use %.0f of %d blocks, but %.0f more are reserved "
      "%s",
      summary.mean_used_blocks, settings.kv_cache_blocks(), summary.mean_reserved_blocks,
      reserves_max_tokens
          ? "in case they reach max_tokens. Use --scheduler-policy MAX_UTILIZATION, lower the "
            "requests' max_tokens, or raise --kv-cache-size."
          : "for their expected output. Raise --kv-cache-size.");
}

std::string DescribeBottleneck(Bottleneck bottleneck, const v1::ServerSettings& settings,
                               const WindowSummary& summary) {
  switch (bottleneck) {
    case Bottleneck::kBatchSize:
      // Each sequence needs one token per step, so the server caps max_batch_size at
      // max_num_tokens.
      return absl::StrFormat(
          "the batch size. Requests queue while %d sequences run. Raise --max-batch-size%s.",
          settings.max_batch_size(),
          settings.max_batch_size() == settings.max_num_tokens() ? " and --max-num-tokens" : "");
    case Bottleneck::kTokenBudget:
      return absl::StrFormat(
          "the token budget. Prompts queue for the %d tokens of a step. Raise --max-num-tokens; if "
          "tokens/s does not increase, the device is the limit.",
          settings.max_num_tokens());
    case Bottleneck::kPromptChunk:
      return absl::StrFormat(
          "the prompt chunk. Prompts queue because prefill is chunked to bound inter-token "
          "latency. Raise --max-prompt-chunk from %d to reduce the time to first token.",
          settings.max_prompt_chunk());
    case Bottleneck::kReservedBlocks:
      return DescribeReservedBlocks(settings, summary);
    case Bottleneck::kFreeBlocks:
      return absl::StrFormat(
          "the KV pool. On average requests use %.0f of %d blocks, and the next request does not "
          "fit. Raise --kv-cache-size.",
          summary.mean_used_blocks, settings.kv_cache_blocks());
    case Bottleneck::kBlockLoads:
      return "loading blocks. Requests wait for the disk or a peer, which is faster than "
             "recomputation. Raise --kv-cache-size or --host-cache-size to keep more blocks in "
             "memory.";
    case Bottleneck::kSharedPrefill:
      break;
  }
  return "prefill. Outputs wait for the prompt that they share. Raise --max-num-tokens.";
}

}  // namespace

std::string DiagnoseBottleneck(const v1::ServerSettings& settings, const WindowSummary& summary) {
  const v1::Totals& totals = summary.totals;
  if (totals.steps() == 0) return "none. The server is idle.";

  const double recomputed_fraction = static_cast<double>(totals.recomputed_tokens()) /
                                     std::max<int64_t>(1, totals.computed_tokens());
  if (recomputed_fraction >= kRecomputedTokenThreshold) {
    return absl::StrFormat(
        "the KV pool. It is exhausted, and %.0f%% of the computed tokens are recomputed after "
        "pauses. Raise --kv-cache-size or --host-cache-size.",
        100 * recomputed_fraction);
  }

  if (summary.queued_seconds > kQueuedTimeThreshold * summary.busy_seconds) {
    const auto& weights = summary.bottleneck_weights;
    return DescribeBottleneck(
        static_cast<Bottleneck>(std::ranges::max_element(weights) - weights.begin()), settings,
        summary);
  }

  if (summary.busy_seconds < kSaturationThreshold * summary.duration_seconds) {
    return "none. Requests start as they arrive, and the server has spare capacity.";
  }
  return "the device's speed. The device was never idle, but few requests queued, so more "
         "clients would raise throughput. For lower inter-token latency, see --device and "
         "--threads.";
}

}  // namespace caravan
