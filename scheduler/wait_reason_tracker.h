#pragma once

#include <array>
#include <optional>
#include <vector>

#include "scheduler/request.h"
#include "scheduler/tenant_queues.h"

namespace caravan {

// The outcome of the current or last scan of the queue, and its history. A queued sequence's reason
// is its own if the scan skipped it, or else that of the skip that blocks its tenant, or else the
// reason for which the scan ended. No operation is linear in the length of the queue.
class WaitReasonTracker {
 public:
  struct Skip {
    Sequence* sequence;
    Tenant* tenant;
    WaitReason reason;
    bool blocks_tenant;  // The scan admits no later sequence of the tenant. At most one skip does.
  };

  // In the order of the scan, so a tenant's skips are the front of its queue.
  std::vector<Skip>& skips() { return skips_; }
  void set_scan_end_reason(WaitReason reason) { scan_end_reason_ = reason; }

  // `sequence` must be queued or loading.
  WaitReason GetReason(const Sequence& sequence) const;
  std::array<int, kNumWaitReasons> CountSequencesByReason(int num_queued_sequences) const;

  // Starts the history of `request`, whose tenant must be set.
  void AddRequest(Request& request) const;

  // Adds the last scan to the history of every waiting request.
  void RecordStep();

  WaitStepCounts GetHistory(const Request& request) const;

  // Assigns to `reason` the steps that the history of `request` has gained since `earlier_history`.
  void ReassignStepsSince(const WaitStepCounts& earlier_history, WaitReason reason,
                          Request& request) const;

  // Returns the most frequent reason in the history of a request that has never been admitted, or
  // nullopt if the history is empty.
  std::optional<WaitReason> FindMostFrequentReason(const Request& request) const;

 private:
  WaitReason GetTenantReason(const Tenant& tenant) const;

  std::vector<Skip> skips_;
  WaitReason scan_end_reason_ = WaitReason::kTokenBudget;
  // A request's history is step_counts_ + Tenant::wait_step_offsets + Request::wait_step_offsets.
  WaitStepCounts step_counts_ = {};
};

}  // namespace caravan
