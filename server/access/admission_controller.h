#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace caravan {

enum class CallKind {
  kGeneration,    // Rejected after StopAdmitting.
  kQuery,         // Such as Tokenize or Abort.
  kSubscription,  // Never completes, so a shutdown does not wait for it.
  kHealthCheck,   // Needs no credentials.
};

// AdmissionController enforces the request count, and MemoryBudget the bytes.
struct QuotaLimits {
  // Per tenant.
  int max_open_requests = 8192;
  int64_t max_open_bytes = int64_t{1} << 30;

  // For all tenants together. The default depends on the available memory.
  std::optional<int64_t> max_total_open_bytes;
};

class QuotaLease;

// Limits the number of each tenant's open requests and subscriptions on one port. It does not
// depend on the transport. Thread-safe.
class AdmissionController {
 public:
  explicit AdmissionController(int max_open_requests) : max_open_requests_(max_open_requests) {}

  absl::StatusOr<std::unique_ptr<QuotaLease>> AdmitCall(const std::string& tenant, CallKind kind);

  // Permanently rejects new generation calls.
  void StopAdmitting();
  // OK until StopAdmitting, and then the status that generation calls get.
  absl::Status GetServingStatus() const;

  // Counts the generation calls that have not delivered their last message.
  int CountOpenGenerations() const;
  // The GetMonotonicTime() of the latest generation call, admitted or not.
  absl::Time GetLastGenerationTime() const;

 private:
  friend class QuotaLease;

  // Has no entry for a count of 0.
  using CallCounts = absl::flat_hash_map<std::string, int>;

  CallCounts& SelectCallCounts(CallKind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return kind == CallKind::kSubscription ? subscription_counts_ : open_request_counts_;
  }

  const int max_open_requests_;

  mutable absl::Mutex mutex_;
  CallCounts open_request_counts_ ABSL_GUARDED_BY(mutex_);
  CallCounts subscription_counts_ ABSL_GUARDED_BY(mutex_);
  int num_open_generations_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time last_generation_time_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status serving_status_ ABSL_GUARDED_BY(mutex_);
};

// One admitted call's slot in its tenant's quota. It must not outlive its controller. Thread-safe.
class QuotaLease {
 public:
  QuotaLease(const QuotaLease&) = delete;
  QuotaLease& operator=(const QuotaLease&) = delete;
  ~QuotaLease();

  // Call before sending the last message, so that a client that has received it can start another
  // request. CountOpenGenerations includes the call until the lease is destroyed. Idempotent.
  void ReleaseSlot();

 private:
  friend class AdmissionController;

  QuotaLease(AdmissionController& controller, std::string tenant, CallKind kind)
      : controller_(controller), tenant_(std::move(tenant)), kind_(kind) {}

  AdmissionController& controller_;
  const std::string tenant_;
  const CallKind kind_;
  bool has_slot_ = true;  // Guarded by the controller's mutex.
};

}  // namespace caravan
