#pragma once

// Scheduler statistics. A request with n sequences counts n times in each count of sequences. Each
// time is a value of GetMonotonicTime().

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "kvcache/kv_cache.h"
#include "kvcache/tiers/external_tier_stats.h"
#include "scheduler/request_params.h"

namespace caravan {

enum class Stage {
  kUnstarted,  // A sequence after the first, until the request's prefill samples its first token.
  kWaiting,
  kLoading,  // Out of the queue while its blocks arrive from an external tier; see BlockLoader.
  kRunning,  // Only a running or loading sequence references blocks.
  kPaused,
  kFinished,
};

inline bool IsQueued(Stage stage) { return stage == Stage::kWaiting || stage == Stage::kPaused; }

// Why a waiting, paused or loading sequence is not running.
enum class WaitReason {
  kBatchFull,        // At least max_batch_size sequences are running.
  kTokenBudget,      // The step's token budget was exhausted.
  kBlocksReserved,   // Enough blocks are free, but running or queued sequences have reserved them.
  kBlocksInUse,      // Too few blocks are free.
  kPrefixComputing,  // Another sequence of its request is computing the prompt, or its last token.
  kBlocksLoading,    // It is in Stage::kLoading.
};
inline constexpr int kNumWaitReasons = 6;
using WaitStepCounts = std::array<int64_t, kNumWaitReasons>;  // Indexed by WaitReason.

// Counters since start-up. A step adds to them when its results are recorded.
struct SchedulerTotals {
  int64_t num_steps = 0;
  int64_t num_added_requests = 0;
  int64_t num_completed_requests = 0;
  int64_t num_computed_tokens = 0;
  int64_t num_recomputed_tokens = 0;  // After a pause, or a change of RoPE frequencies.
  int64_t num_generated_tokens = 0;   // Excludes tokens sampled after a stop string.
  int64_t num_draft_tokens = 0;
  int64_t num_accepted_tokens = 0;  // Draft tokens that equalled the sampled token.
  // The part of the two counts above that the draft model proposed.
  int64_t num_model_draft_tokens = 0;
  int64_t num_model_accepted_tokens = 0;
  int64_t num_pauses = 0;
};

// The size of one step. Prefill includes recomputation after a pause.
struct StepStats {
  int num_sequences() const { return num_prefill_sequences + num_decode_sequences; }

  int num_prefill_sequences = 0;
  int num_decode_sequences = 0;
  int num_prefill_tokens = 0;
  int num_recomputed_tokens = 0;
  int num_draft_tokens = 0;
  int num_model_draft_tokens = 0;  // Included in num_draft_tokens.
};

// One iteration of the engine loop. It completes exactly one step, unless there was none to run, as
// after the cancellation of the last request.
struct IterationStats {
  int64_t iteration = 0;  // From 1.
  absl::Time end_time;
  // From the start of the step's scheduling, or from the end of the previous step if that is later.
  absl::Duration latency;

  StepStats step;  // The completed step; all zero if there was none.
  int num_new_requests = 0;
  int num_completed_requests = 0;

  // The state at end_time.
  int num_active_requests = 0;
  int num_running_sequences = 0;
  int num_waiting_sequences = 0;  // Includes the paused and the loading sequences.
  int num_paused_sequences = 0;
  std::array<int, kNumWaitReasons> num_waiting_by_reason = {};
  int num_reserved_blocks = 0;  // Free, but reserved by running sequences.
  KvCacheStats cache;
  ExternalTierStats external_tiers;
  SchedulerTotals totals;
};

struct RequestTiming {
  absl::Time arrival_time;
  std::optional<absl::Time> first_scheduled_time;
  std::optional<absl::Time> first_token_time;
  std::optional<absl::Time> last_token_time;
};

// Selects whole requests, in arrival order.
struct SequenceStateQuery {
  RequestId first_request_id = 0;
  // The result ends with the request at which it reaches max_sequences entries.
  int max_sequences = std::numeric_limits<int>::max();
  std::optional<std::string> tenant;  // Unset selects all tenants.
};

// One sequence of an active request.
struct SequenceState {
  RequestId request_id;
  int sequence_index;
  Stage stage;
  std::optional<WaitReason> wait_reason;
  float priority;
  int num_prompt_tokens;
  int num_cached_tokens;
  int num_computed_tokens;
  int num_generated_tokens;
  int max_tokens;
  int num_blocks;
  RequestTiming timing;  // Of the whole request.

  // From RequestParams. Set only if sequence_index is 0.
  std::string external_request_id;
  std::string tenant;
};

}  // namespace caravan
