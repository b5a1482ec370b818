#pragma once

#include <condition_variable>
#include <cstdint>
#include <limits>
#include <mutex>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"

namespace caravan {

// What a charge is for. Each value may fill more of a tenant's limit than the previous one, so that
// a full queue or an unread stream does not fail the tenant's streams that are being read.
enum class ChargePriority : uint8_t {
  kNewRequest,  // Up to 14/16 of the limit.
  kBuffer,      // An arriving message, or a large amount of unread output. Up to 15/16.
  kProgress,    // The next tokens or message of an admitted call.
};

class MemoryCharge;

// Accounts for the memory that the server allocates for callers, per tenant and in total. It does
// not depend on the transport. Thread-safe.
//
// A quarter of `max_total_bytes` is reserved for small tenants, which use at most 1/256 of it. A
// larger tenant may use twice the free bytes of the shared three quarters, so its limit
// falls as the server fills and no set of tenants can exhaust the total.
class MemoryBudget {
 public:
  MemoryBudget(int64_t max_tenant_bytes, int64_t max_total_bytes)
      : max_tenant_bytes_(max_tenant_bytes), max_total_bytes_(max_total_bytes) {}

  // Returns a charge of 0 bytes, which must not outlive the budget.
  MemoryCharge CreateCharge(const std::string& tenant);

  int64_t GetUsedBytes() const;
  int64_t max_total_bytes() const { return max_total_bytes_; }

  // Blocks until charges have released `num_bytes` since the previous call returned. Returns false
  // if a stop is requested first. Only one thread may call it.
  bool WaitForRelease(int64_t num_bytes, const std::stop_token& stop_token);

 private:
  friend class MemoryCharge;

  struct Account {
    int num_charges = 0;
    int64_t used_bytes = 0;
    // The minimum of used_bytes since the last kNewRequest charge.
    int64_t admitted_bytes = 0;
  };
  using AccountEntry = std::pair<const std::string, Account>;

  absl::Status AddBytes(Account& account, int64_t num_bytes, ChargePriority priority);
  void ReleaseBytes(Account& account, int64_t num_bytes);
  void CloseCharge(AccountEntry& entry);

  // Requires mutex_.
  bool FitsTotalLimit(const Account& account, int64_t num_bytes, ChargePriority priority) const;

  const int64_t max_tenant_bytes_;
  const int64_t max_total_bytes_;

  // Guards the members below. ThreadSanitizer cannot instrument absl::Mutex in a shared library.
  mutable std::mutex mutex_;
  absl::node_hash_map<std::string, Account> accounts_;  // Only tenants that have a charge.
  int64_t used_bytes_ = 0;
  std::condition_variable_any release_condition_;
  int64_t released_bytes_ = 0;
  int64_t release_threshold_bytes_ = std::numeric_limits<int64_t>::max();
};

// A number of bytes in one tenant's account, released on destruction. Resize it before allocating
// and after freeing. Not thread-safe.
class MemoryCharge {
 public:
  MemoryCharge(MemoryCharge&& other) noexcept
      : budget_(other.budget_),
        entry_(std::exchange(other.entry_, nullptr)),
        num_bytes_(std::exchange(other.num_bytes_, 0)) {}
  MemoryCharge& operator=(MemoryCharge&&) = delete;
  ~MemoryCharge();

  int64_t num_bytes() const { return num_bytes_; }

  // Returns RESOURCE_EXHAUSTED, and changes nothing, if an increase would exceed a limit.
  absl::Status Resize(int64_t num_bytes, ChargePriority priority);
  absl::Status AddBytes(int64_t num_bytes, ChargePriority priority) {
    return Resize(num_bytes_ + num_bytes, priority);
  }

  // Does nothing if the charge is already at most `num_bytes`.
  void ShrinkTo(int64_t num_bytes);

  // Returns a charge of 0 bytes in the same account.
  MemoryCharge CreateSibling() const { return budget_.CreateCharge(entry_->first); }

 private:
  friend class MemoryBudget;

  MemoryCharge(MemoryBudget& budget, MemoryBudget::AccountEntry& entry)
      : budget_(budget), entry_(&entry) {}

  MemoryBudget& budget_;
  MemoryBudget::AccountEntry* entry_;  // Null after a move.
  int64_t num_bytes_ = 0;
};

}  // namespace caravan
