#pragma once

#include <cstdint>
#include <expected>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/kv_cache.h"
#include "scheduler/backfill_policy.h"
#include "scheduler/fair_share.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/reservation_policy.h"
#include "scheduler/tenant_queues.h"
#include "scheduler/token_budget.h"
#include "scheduler/wait_reason_tracker.h"

namespace caravan {

// Selects the waiting and paused sequences that start running, and records why the others do not.
// It never changes the cache or a sequence's stage. In every method, `running` is in admission
// order.
class AdmissionQueue {
 public:
  // A sequence whose AdmissionAttempt::skip_count reaches this value blocks its tenant's queue.
  static constexpr int kMaxSkipCount = 32;

  // The state of one scan of the queues.
  struct Scan {
    // A sequence is admitted only if it may precede its tenant's deferred prefills.
    std::span<Sequence* const> deferred_prefills;
    int num_unreserved_blocks = 0;
    int num_rejected_loaded_sequences = 0;
    int num_rejected_reservations = 0;
    TenantRank last_blocked_rank;
    int num_blocked_tenants = 0;
  };

  struct Admission {
    Sequence* sequence;
    PrefixMatch prefix_match;
    // If true, the sequence may begin a load, which needs no token budget, but must not run.
    bool is_for_load_only = false;
  };

  // The arguments must outlive the queue.
  AdmissionQueue(const SchedulerOptions& options, const KvCache& cache,
                 const TenantQueues& tenant_queues, const ReservationPolicy& reservation_policy,
                 const FairSharePolicy& fair_share)
      : options_(options),
        cache_(cache),
        tenant_queues_(tenant_queues),
        reservation_policy_(reservation_policy),
        fair_share_(fair_share),
        backfill_policy_(options, reservation_policy, fair_share) {}

  WaitReasonTracker& wait_reasons() { return wait_reasons_; }
  const WaitReasonTracker& wait_reasons() const { return wait_reasons_; }

  // Call when `sequence` stops being queued.
  void RemoveSequence(Sequence& sequence);

  // Call once per step, before its scans, with the queued sequences whose loads have just ended.
  // They have already had their turn, so they are tried before the other queued sequences.
  void set_loaded_sequences(std::vector<Sequence*> sequences) {
    loaded_sequences_ = std::move(sequences);
  }

  // Call once per step, before its scans. Looks for a starved sequence: one that is within its
  // tenant's fair share, but does not fit because another tenant exceeds its own. Returns the
  // sequence that the caller must pause for it, if any.
  Sequence* UpdateStarvedSequence(std::span<Sequence* const> running);

  // If true, the next admission is the starved sequence, and the step must have capacity for it.
  bool has_starved_sequence() const { return starved_sequence_ != nullptr; }

  Scan BeginScan(std::span<Sequence* const> running, std::span<Sequence* const> deferred_prefills);

  // Returns the next sequence to admit and deducts its reservation from `scan`, or returns nullopt
  // at the end of the scan. Before the next call, the caller must admit the sequence or try its
  // external tiers.
  std::optional<Admission> SelectNextSequence(Scan& scan, std::span<Sequence* const> running,
                                              const TokenBudget& budget);

 private:
  // The resource that a queued sequence lacks and can preempt from other tenants.
  enum class LimitingResource { kNone, kBatchSize, kBlocks, kNotPreemptible };

  LimitingResource FindLimitingResource(const Sequence& sequence, int num_unreserved_blocks,
                                        std::span<Sequence* const> running) const;

  std::optional<Admission> SelectFromLoadedSequences(Scan& scan,
                                                     std::span<Sequence* const> running);
  std::optional<Admission> SelectFromBackfillReservations(Scan& scan,
                                                          std::span<Sequence* const> running);
  std::optional<Admission> SelectFromTenant(Tenant& tenant, Scan& scan,
                                            std::span<Sequence* const> running);
  std::nullopt_t EndScan(WaitReason reason);

  std::expected<Admission, WaitReason> TryAdmitSequence(Sequence& sequence, Scan& scan,
                                                        std::span<Sequence* const> running);
  bool CanPrecedeDeferredPrefills(const Sequence& sequence,
                                  std::span<Sequence* const> deferred_prefills) const;
  std::optional<PrefixMatch> MatchPrefixIfBlocksAvailable(Sequence& sequence,
                                                          const Scan& scan) const;
  PrefixMatch FindReusablePrefix(const Sequence& sequence) const;

  const SchedulerOptions& options_;
  const KvCache& cache_;
  const TenantQueues& tenant_queues_;
  const ReservationPolicy& reservation_policy_;
  const FairSharePolicy& fair_share_;

  BackfillPolicy backfill_policy_;
  WaitReasonTracker wait_reasons_;
  Sequence* starved_sequence_ = nullptr;
  std::vector<Sequence*> loaded_sequences_;
  int64_t admission_count_ = 0;
  TenantRank resume_rank_;  // The last rank visited by a scan that reached its tenant limit.
};

}  // namespace caravan
