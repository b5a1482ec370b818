#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/kv_cache.h"
#include "scheduler/request_params.h"

namespace caravan {

class BlockDirectory;
class ExternalTier;

enum class SchedulerPolicy { kGuaranteedNoEvict, kMaxUtilization };

// Bounds the latency that prefill adds to the steps of decoding sequences.
struct PrefillLimit {
  // While any sequence decodes, a step's prefill cost is at most max_tokens + 2 *
  // num_decode_sequences, because a larger batch already has longer steps.
  int max_tokens = std::numeric_limits<int>::max();
  // The prefill cost of a token is 1 + position / attention_breakeven_position.
  int attention_breakeven_position = std::numeric_limits<int>::max();
};

// For RoPE whose frequencies depend on the sequence length. All lengths up to original_length share
// one set of frequencies.
struct RopeLengthRule {
  int original_length = std::numeric_limits<int>::max();
  // If false (dynamic NTK), each greater length has its own set, and the prompt's length selects
  // it. If true (LongRoPE), all greater lengths share a second set, with which a sequence is
  // recomputed when its length exceeds original_length.
  bool recompute_on_crossing = false;
};

// A second model, whose KV pool has the same blocks as the target's. It has the target's batch
// limits and no sliding window.
struct DraftModel {
  // Runs a whole step, while the target has none in flight. The results last until the next call.
  std::function<absl::StatusOr<std::span<const SampleResult>>(const Batch&)> run_step;
  int vocab_size;  // It may differ from target_vocab_size by padding.
  int target_vocab_size;
  int max_seq_len;
  int memory_bound_tokens;  // As in SchedulerOptions.
};

// The tiers beyond the device and the host. See BlockLoader.
struct ExternalTierOptions {
  // Null unless the server loads blocks or serves them to peers.
  std::shared_ptr<BlockDirectory> directory;
  std::vector<std::shared_ptr<ExternalTier>> tiers;  // In the order in which they are tried.
  // A load ends once it lags this far behind the estimated progress of recomputation.
  absl::Duration load_timeout;
  absl::Duration initial_token_latency;  // Of prefill, until steps have been measured.
};

struct SchedulerOptions {
  SchedulerPolicy policy = SchedulerPolicy::kMaxUtilization;
  int max_batch_size = 0;  // Sequences per step; at most max_num_tokens.
  int max_num_tokens = 0;  // Tokens per step.
  PrefillLimit prefill_limit;
  // Proposers fill a step up to this many decode and draft tokens. 0 disables speculative decoding.
  int max_speculative_batch_tokens = 0;
  // The initial estimate of the token count up to which a step's latency is nearly constant.
  int memory_bound_tokens = 16;
  std::optional<DraftModel> draft_model;
  RopeLengthRule rope_length_rule;
  KvCacheOptions cache;
  ExternalTierOptions external_tiers;
  int event_buffer_blocks = 65536;
  absl::Duration max_mask_wait = absl::Milliseconds(100);  // Caps MaskScheduler's timeouts.

  // Each sample costs one token of the budget, but the last prompt of a step may exceed the budget
  // by the first samples of its other sequences.
  int max_num_samples() const { return max_num_tokens + kMaxSequencesPerRequest - 1; }

  // GUARANTEED_NO_EVICT cannot pause a tenant that fills the batch. It admits other tenants beyond
  // max_batch_size instead, and each step omits the excess.
  int max_running_sequences() const {
    return policy == SchedulerPolicy::kGuaranteedNoEvict ? 2 * max_batch_size : max_batch_size;
  }

  // True if a sequence that exceeds rope_length_rule.original_length keeps its reservation and
  // restarts its prefill. Under MAX_UTILIZATION it is queued again, to reuse cached blocks.
  bool recomputes_while_running() const {
    return rope_length_rule.recompute_on_crossing && policy == SchedulerPolicy::kGuaranteedNoEvict;
  }
};

}  // namespace caravan
