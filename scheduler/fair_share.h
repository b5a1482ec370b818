#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/reservation_policy.h"
#include "scheduler/tenant_queues.h"

namespace caravan {

// Divides the batch and the pool equally among the tenants that have running sequences. A tenant
// may exceed its share until another needs it. In every method, `running` is in admission order.
class FairSharePolicy {
 public:
  // The arguments must outlive the policy.
  FairSharePolicy(const SchedulerOptions& options, const ReservationPolicy& reservation_policy,
                  const TenantQueues& tenant_queues)
      : options_(options), reservation_policy_(reservation_policy), tenant_queues_(tenant_queues) {}

  // True if `tenant` stays within its share with one more sequence.
  bool FitsBatchShare(const Tenant& tenant) const {
    return tenant.num_running_sequences < options_.max_batch_size / CountSharingTenants(tenant);
  }

  // True if `tenant` stays within its share with `num_blocks` more blocks.
  bool FitsPoolShare(const Tenant& tenant, int num_blocks,
                     std::span<Sequence* const> running) const {
    return reservation_policy_.CountTenantBlocks(tenant, running) + num_blocks <=
           GetFairShareBlockCount(tenant);
  }

  // Each method below selects a tenant, and returns the last admitted of that tenant's
  // lowest-priority sequences.
  // For a full batch: selects the tenant with the highest num_running_sequences.
  static Sequence& SelectBatchVictim(std::span<Sequence* const> running);

  // For a failed allocation: selects the tenant with the most blocks.
  Sequence& SelectPoolVictim(std::span<Sequence* const> running) const;

  // For `starved_tenant`: selects the tenant with the most blocks, if their count exceeds
  // GetFairShareBlockCount(starved_tenant). May return null.
  Sequence* FindPoolVictim(const Tenant& starved_tenant, std::span<Sequence* const> running) const;

 private:
  // Counts the tenants that have running sequences, and `tenant`.
  int CountSharingTenants(const Tenant& tenant) const {
    return tenant_queues_.num_running_tenants() + (tenant.num_running_sequences == 0);
  }
  int GetFairShareBlockCount(const Tenant& tenant) const {
    return options_.cache.num_device_blocks / CountSharingTenants(tenant);
  }
  const Tenant& FindTenantWithMostBlocks(std::span<Sequence* const> running) const;

  const SchedulerOptions& options_;
  const ReservationPolicy& reservation_policy_;
  const TenantQueues& tenant_queues_;
};

// Returns at most `max_sequences` of `running`, in the same order, for the step with `step_index`.
// It omits sequences of the tenants with the most running sequences, round robin. An omitted
// sequence keeps its blocks.
std::vector<Sequence*> SelectStepSequences(std::span<Sequence* const> running, int max_sequences,
                                           int64_t step_index);

// The order in which running prefills take a step's token budget.
struct PrefillOrder {
  Tenant* first_tenant = nullptr;    // Null if there is no prefill.
  std::vector<Sequence*> immediate;  // Before any queued sequence.
  std::vector<Sequence*> deferred;   // After the queued sequences that may precede them.
};

// Orders by the tenants' prefill_stamp, then by admission. If `should_yield`, the first tenant's
// oldest prefill is deferred, and so is every prefill that would precede another tenant's arrival.
PrefillOrder OrderPrefills(std::span<Sequence* const> running, bool should_yield,
                           int num_queued_sequences);

}  // namespace caravan
