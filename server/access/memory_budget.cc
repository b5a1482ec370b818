#include "server/access/memory_budget.h"

#include <algorithm>

#include "base/status.h"

namespace caravan {
namespace {

constexpr double kSmallTenantFraction = 1.0 / 256;
constexpr double kSharedFraction = 0.75;
constexpr double kMaxBytesPerFreeByte = 2;
// Admitted requests may grow into half of the small tenants' reserve.
constexpr double kAdmittedGrowthFraction = 0.875;

double GetUsableFraction(ChargePriority priority) {
  return (14 + std::to_underlying(priority)) / 16.0;
}

}  // namespace

MemoryCharge MemoryBudget::CreateCharge(const std::string& tenant) {
  const std::scoped_lock lock(mutex_);
  AccountEntry& entry = *accounts_.try_emplace(tenant).first;
  ++entry.second.num_charges;
  return {*this, entry};
}

int64_t MemoryBudget::GetUsedBytes() const {
  const std::scoped_lock lock(mutex_);
  return used_bytes_;
}

bool MemoryBudget::WaitForRelease(int64_t num_bytes, const std::stop_token& stop_token) {
  std::unique_lock lock(mutex_);
  release_threshold_bytes_ = num_bytes;
  release_condition_.wait(lock, stop_token,
                          [this] { return released_bytes_ >= release_threshold_bytes_; });
  released_bytes_ = 0;
  return !stop_token.stop_requested();
}

absl::Status MemoryBudget::AddBytes(Account& account, int64_t num_bytes, ChargePriority priority) {
  const std::scoped_lock lock(mutex_);
  const int64_t tenant_bytes = account.used_bytes + num_bytes;
  if (const double usable_bytes = GetUsableFraction(priority) * max_tenant_bytes_;
      tenant_bytes > usable_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("this tenant's open requests and unread responses would use %d bytes, but "
                        "`max_open_bytes` is %d, of which this call may use %.0f",
                        tenant_bytes, max_tenant_bytes_, usable_bytes));
  }
  // The message omits the tenant's current limit, which would reveal the other tenants' usage.
  if (!FitsTotalLimit(account, num_bytes, priority)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this tenant's open requests and unread responses would use %d bytes, which exceeds its "
        "share of the server's `max_total_open_bytes` of %d",
        tenant_bytes, max_total_bytes_));
  }
  account.used_bytes = tenant_bytes;
  used_bytes_ += num_bytes;
  if (priority == ChargePriority::kNewRequest) account.admitted_bytes = tenant_bytes;
  return absl::OkStatus();
}

bool MemoryBudget::FitsTotalLimit(const Account& account, int64_t num_bytes,
                                  ChargePriority priority) const {
  const int64_t total_bytes = used_bytes_ + num_bytes;
  const double required_limit = (account.used_bytes + num_bytes) / GetUsableFraction(priority);
  if (required_limit <= kSmallTenantFraction * max_total_bytes_) {
    return total_bytes <= max_total_bytes_;
  }
  const double free_shared_bytes = kSharedFraction * max_total_bytes_ - total_bytes;
  if (required_limit <= kMaxBytesPerFreeByte * free_shared_bytes) return true;

  // Other tenants may have lowered the limit since these requests were admitted. They keep the
  // headroom that they had then.
  const double limit_at_admission =
      account.admitted_bytes / GetUsableFraction(ChargePriority::kNewRequest);
  return priority != ChargePriority::kNewRequest && required_limit <= limit_at_admission &&
         total_bytes <= kAdmittedGrowthFraction * max_total_bytes_;
}

void MemoryBudget::ReleaseBytes(Account& account, int64_t num_bytes) {
  const std::scoped_lock lock(mutex_);
  used_bytes_ -= num_bytes;
  account.used_bytes -= num_bytes;
  account.admitted_bytes = std::min(account.admitted_bytes, account.used_bytes);
  released_bytes_ += num_bytes;
  if (released_bytes_ >= release_threshold_bytes_) release_condition_.notify_one();
}

void MemoryBudget::CloseCharge(AccountEntry& entry) {
  const std::scoped_lock lock(mutex_);
  if (--entry.second.num_charges == 0) accounts_.erase(accounts_.find(entry.first));
}

MemoryCharge::~MemoryCharge() {
  if (entry_ == nullptr) return;
  ShrinkTo(0);
  budget_.CloseCharge(*entry_);
}

absl::Status MemoryCharge::Resize(int64_t num_bytes, ChargePriority priority) {
  ShrinkTo(num_bytes);
  if (num_bytes == num_bytes_) return absl::OkStatus();
  RETURN_IF_ERROR(budget_.AddBytes(entry_->second, num_bytes - num_bytes_, priority));
  num_bytes_ = num_bytes;
  return absl::OkStatus();
}

void MemoryCharge::ShrinkTo(int64_t num_bytes) {
  if (num_bytes >= num_bytes_) return;
  budget_.ReleaseBytes(entry_->second, std::exchange(num_bytes_, num_bytes) - num_bytes);
}

}  // namespace caravan
