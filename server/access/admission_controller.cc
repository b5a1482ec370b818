#include "server/access/admission_controller.h"

#include "base/clock.h"
#include "base/status.h"
#include "server/limits.h"

namespace caravan {

absl::StatusOr<std::unique_ptr<QuotaLease>> AdmissionController::AdmitCall(
    const std::string& tenant, CallKind kind) {
  const absl::MutexLock lock(&mutex_);
  if (kind == CallKind::kGeneration) {
    last_generation_time_ = GetMonotonicTime();
    RETURN_IF_ERROR(serving_status_);
  }
  int& call_count = SelectCallCounts(kind)[tenant];
  if (kind == CallKind::kSubscription && call_count == kMaxSubscribers) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("this tenant has %d subscribers, which is the limit", call_count));
  }
  if (kind != CallKind::kSubscription && call_count == max_open_requests_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this tenant has %d requests waiting or running, which is the limit of `max_open_requests`",
        call_count));
  }
  ++call_count;
  num_open_generations_ += kind == CallKind::kGeneration;
  return std::unique_ptr<QuotaLease>(new QuotaLease(*this, tenant, kind));
}

void AdmissionController::StopAdmitting() {
  const absl::MutexLock lock(&mutex_);
  serving_status_ = absl::UnavailableError("the server is shutting down");
}

absl::Status AdmissionController::GetServingStatus() const {
  const absl::MutexLock lock(&mutex_);
  return serving_status_;
}

int AdmissionController::CountOpenGenerations() const {
  const absl::MutexLock lock(&mutex_);
  return num_open_generations_;
}

absl::Time AdmissionController::GetLastGenerationTime() const {
  const absl::MutexLock lock(&mutex_);
  return last_generation_time_;
}

QuotaLease::~QuotaLease() {
  ReleaseSlot();
  const absl::MutexLock lock(&controller_.mutex_);
  controller_.num_open_generations_ -= kind_ == CallKind::kGeneration;
}

void QuotaLease::ReleaseSlot() {
  const absl::MutexLock lock(&controller_.mutex_);
  if (!std::exchange(has_slot_, false)) return;
  AdmissionController::CallCounts& call_counts = controller_.SelectCallCounts(kind_);
  if (--call_counts[tenant_] == 0) call_counts.erase(tenant_);
}

}  // namespace caravan
