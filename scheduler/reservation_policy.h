#pragma once

#include <span>
#include <vector>

#include "kvcache/kv_cache.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/tenant_queues.h"

namespace caravan {

// Decides how many blocks each sequence reserves. A sequence is admitted only if the pool covers
// its reservation and those of all running sequences. The two SchedulerPolicy values differ in the
// number of tokens reserved.
class ReservationPolicy {
 public:
  // The arguments must outlive the policy. The sequences in `loading` have reservations as if they
  // were in each method's `running`.
  ReservationPolicy(const SchedulerOptions& options, const KvCache& cache,
                    const std::vector<Sequence*>& loading);

  // Returns the peak block count of a running sequence, up to its reserved length.
  int CountReservedBlocks(const Sequence& sequence) const {
    return CountPeakBlocks(sequence, sequence.num_computed_tokens);
  }

  // Returns the unreserved blocks that a queued sequence needs in order to start from `match`.
  int CountRequiredBlocks(const Sequence& sequence, const PrefixMatch& match) const;

  // Returns the free blocks that `running` has not reserved. Negative if the reservations exceed
  // the pool.
  int CountUnreservedBlocks(std::span<Sequence* const> running) const;

  // Returns the blocks that `tenant` references or has reserved.
  int CountTenantBlocks(const Tenant& tenant, std::span<Sequence* const> running) const;

  // Both methods update Tenant::estimated_output_tokens.
  static void RecordOutputLength(const Sequence& sequence);
  static void RecordAllocationFailure(const Sequence& sequence);

 private:
  int GetReservedLength(const Sequence& sequence) const;
  int CountPeakBlocks(const Sequence& sequence, int num_computed_tokens) const;
  int CountChargedBlocks(const Sequence& sequence) const;

  const SchedulerOptions& options_;
  const KvCache& cache_;
  const std::vector<Sequence*>& loading_;
  // If true, each sequence is charged in full for the blocks that it shares, because the sharing
  // does not last: they leave a sliding window, or are recomputed with other RoPE frequencies.
  const bool charges_shared_blocks_;
};

}  // namespace caravan
