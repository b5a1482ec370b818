#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "scheduler/request.h"

namespace caravan {

struct ByPriorityThenArrival {
  static auto GetSortKey(const Sequence* sequence) {
    return std::tuple(-sequence->request.params().priority, sequence->request.id(),
                      sequence->index);
  }
  bool operator()(const Sequence* a, const Sequence* b) const {
    return GetSortKey(a) < GetSortKey(b);
  }
};

// The tenant with the fewest running sequences is served first, and ties are served round robin.
using TenantRank = std::pair<int, int64_t>;

// Exists while the tenant has active requests. Priorities order only one tenant's sequences.
struct Tenant {
  static constexpr float kInitialEstimatedOutputTokens = 128;

  TenantRank rank() const { return {num_running_sequences, admission_stamp}; }

  absl::string_view name;
  int num_requests = 0;
  int num_running_sequences = 0;
  // Logical timestamps for round-robin ordering, from TenantQueues::last_stamp_. Both are set at
  // the tenant's creation, and are unique among the tenants.
  int64_t admission_stamp = 0;  // Renewed at each of its admissions and loads.
  int64_t prefill_stamp = 0;    // Renewed after its prefills have had precedence.
  float estimated_output_tokens = kInitialEstimatedOutputTokens;  // See ReservationPolicy.
  WaitStepCounts wait_step_offsets = {};                          // See WaitReasonTracker.
  absl::btree_set<Sequence*, ByPriorityThenArrival> queue;        // Waiting and paused sequences.
};

// One queue per tenant. Every operation is at most logarithmic in the number of tenants.
class TenantQueues {
 public:
  // AddRequest sets request.tenant, and RemoveRequest clears it.
  void AddRequest(Request& request);
  void RemoveRequest(Request& request);

  // Call before sequence.stage changes to `new_stage`.
  void RecordStageChange(Sequence& sequence, Stage new_stage);

  void RenewPrefillStamp(Tenant& tenant) { tenant.prefill_stamp = ++last_stamp_; }

  // Returns the first tenant after `rank` that has a queued sequence, or null. TenantRank()
  // precedes every tenant.
  Tenant* FindQueuedTenantAfter(TenantRank rank) const {
    const auto entry = queued_tenants_.upper_bound(rank);
    return entry == queued_tenants_.end() ? nullptr : entry->second;
  }

  int num_tenants() const { return std::ssize(tenants_); }
  int num_running_tenants() const { return num_running_tenants_; }
  int num_queued_sequences() const { return num_queued_sequences_; }
  int num_paused_sequences() const { return num_paused_sequences_; }

  absl::Status CheckInvariants(int num_active_requests) const;

 private:
  absl::node_hash_map<std::string, Tenant> tenants_;
  absl::btree_map<TenantRank, Tenant*> queued_tenants_;
  int num_running_tenants_ = 0;
  int num_queued_sequences_ = 0;
  int num_paused_sequences_ = 0;
  int64_t last_stamp_ = 0;

  // The last tenant to be removed, so that a server's only tenant keeps its estimate while idle.
  std::string last_removed_tenant_name_;
  float last_removed_estimated_output_tokens_ = Tenant::kInitialEstimatedOutputTokens;
};

}  // namespace caravan
