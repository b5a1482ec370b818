#pragma once

#include "kvcache/kv_cache.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/reservation_policy.h"

namespace caravan {

// Appends tokens to the drafts of one step, within that step's limits, and allocates their slots.
class DraftBuilder {
 public:
  struct Limits {
    int num_step_tokens = 0;   // The step's decode and prefill tokens so far.
    int max_draft_tokens = 0;  // Of all sequences.
    int num_spare_blocks = 0;  // The free blocks that drafts may take beyond their reservations.
  };

  // The references must outlive the builder.
  DraftBuilder(const SchedulerOptions& options, KvCache& cache,
               const ReservationPolicy& reservation_policy, const Limits& limits)
      : options_(options),
        cache_(cache),
        reservation_policy_(reservation_policy),
        limits_(limits) {}

  int num_draft_tokens() const { return num_draft_tokens_; }
  int num_step_tokens() const { return limits_.num_step_tokens + num_draft_tokens_; }

  // False if the draft of `sequence` has reached a limit on its length, or the step's budget.
  bool CanAppendToken(const Sequence& sequence) const;

  // Returns false, and appends nothing, if a limit is reached, no block is available, or `token`
  // would end the sequence.
  bool AppendToken(Sequence& sequence, TokenId token, bool is_from_model = false);

 private:
  const SchedulerOptions& options_;
  KvCache& cache_;
  const ReservationPolicy& reservation_policy_;
  Limits limits_;
  int num_draft_tokens_ = 0;
};

}  // namespace caravan
