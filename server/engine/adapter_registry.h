#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/adapter_identity.h"

namespace caravan {

struct AdapterState {
  std::shared_ptr<const AdapterIdentity> identity;
  std::string source;
  int max_rank = 0;
  int64_t num_bytes = 0;
  int num_open_requests = 0;
  bool is_unloading = false;
};

// The loaded adapters, their memory and their open requests. It does not access a device, and must
// outlive its leases. Thread-safe.
class AdapterRegistry {
 public:
  static constexpr int kMaxAdapters = 1024;
  static constexpr int kMaxNameBytes = 256;

  struct Lease {
    std::shared_ptr<const AdapterIdentity> identity;
    std::shared_ptr<const void> reference;  // An unload waits until its copies are destroyed.
  };

  // With a `max_bytes` of 0, no adapter can be loaded.
  explicit AdapterRegistry(int64_t max_bytes = 0) : max_bytes_(max_bytes) {}

  int64_t max_bytes() const { return max_bytes_; }
  int64_t GetFreeBytes() const;

  // Each is sorted by name. ListNames omits the adapters that are being unloaded.
  std::vector<AdapterState> ListAdapters() const;
  std::vector<std::string> ListNames() const;
  bool HasAdapter(absl::string_view name) const;

  // Both return NOT_FOUND unless the adapter accepts requests.
  absl::StatusOr<Lease> AcquireByName(absl::string_view name);
  absl::StatusOr<Lease> AcquireById(int64_t id);

  // Returns the slot that a new adapter would have, or why it cannot be added.
  absl::StatusOr<AdapterSlot> FindFreeSlot(absl::string_view name, int64_t num_bytes) const;
  // Must follow FindFreeSlot for the same adapter, with no other AddAdapter between the two.
  void AddAdapter(AdapterState state);

  // Stops granting leases, and calls `on_idle` once the adapter has none: in this call, or on the
  // thread that destroys the last one. The adapter keeps its name, slot and bytes until
  // RemoveAdapter.
  absl::Status BeginUnload(absl::string_view name,
                           std::move_only_function<void(const AdapterIdentity&)> on_idle);
  void RemoveAdapter(const std::string& name);

 private:
  struct Entry {
    AdapterState state;
    std::move_only_function<void(const AdapterIdentity&)> on_idle;
  };

  // These three require mutex_.
  int64_t CountUsedBytes() const;
  absl::StatusOr<Entry*> FindEntry(absl::string_view name);
  Lease CreateLease(Entry& entry);

  // Unlocks `lock`.
  static void NotifyIfIdle(Entry& entry, std::unique_lock<std::mutex> lock);

  const int64_t max_bytes_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace caravan
