#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "scheduler/fair_share.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/reservation_policy.h"

namespace caravan {

// Keeps a sequence that lacks blocks from being starved by other tenants' smaller ones, without
// stopping those tenants while it waits. The blocked sequence gets a backfill reservation. Another
// tenant's sequence is admitted first (backfilled) only if the reserving sequence's delay stays
// bounded.
class BackfillPolicy {
 public:
  struct BackfillReservation {
    Sequence* sequence;       // The front of its tenant's queue.
    int64_t admission_count;  // AdmissionQueue::admission_count_ at the reservation's creation.
  };

  // The arguments must outlive the policy.
  BackfillPolicy(const SchedulerOptions& options, const ReservationPolicy& reservation_policy,
                 const FairSharePolicy& fair_share)
      : options_(options), reservation_policy_(reservation_policy), fair_share_(fair_share) {}

  std::span<const BackfillReservation> reservations() const {
    return reservations_;
  }  // Oldest first.

  // Call when the queued `sequence` lacks blocks. Adds a reservation if `sequence` is the front of
  // its tenant's queue, and the tenant's running sequences are within its fair share of the pool.
  void TryAddReservation(Sequence& sequence, int64_t admission_count,
                         std::span<Sequence* const> running);
  void RemoveReservation(const Sequence& sequence);
  void RemoveIneligibleReservations(std::span<Sequence* const> running);

  // True if the reservations permit admitting `sequence`, whose admission_attempt must be current.
  // Only the reservations older than that of the tenant of `sequence` apply.
  bool PermitsAdmission(const Sequence& sequence, int num_matched_tokens, int num_unreserved_blocks,
                        std::span<Sequence* const> running) const;

 private:
  bool IsEligibleForReservation(const Sequence& sequence, std::span<Sequence* const> running) const;
  bool CanBackfill(const BackfillReservation& reservation, const Sequence& sequence,
                   int num_matched_tokens, std::span<Sequence* const> running) const;
  int CountRemainingSteps(const Sequence& sequence, int num_computed_tokens) const;

  const SchedulerOptions& options_;
  const ReservationPolicy& reservation_policy_;
  const FairSharePolicy& fair_share_;
  std::vector<BackfillReservation> reservations_;
};

}  // namespace caravan
