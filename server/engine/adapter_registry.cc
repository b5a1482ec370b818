#include "server/engine/adapter_registry.h"

#include <algorithm>
#include <bitset>
#include <ranges>
#include <utility>

#include "base/status.h"
#include "base/text.h"

namespace caravan {

int64_t AdapterRegistry::CountUsedBytes() const {
  int64_t num_bytes = 0;
  for (const auto& [name, entry] : entries_) num_bytes += entry.state.num_bytes;
  return num_bytes;
}

int64_t AdapterRegistry::GetFreeBytes() const {
  const std::scoped_lock lock(mutex_);
  return max_bytes_ - CountUsedBytes();
}

std::vector<AdapterState> AdapterRegistry::ListAdapters() const {
  const std::scoped_lock lock(mutex_);
  return {std::from_range, entries_ | std::views::values | std::views::transform(&Entry::state)};
}

std::vector<std::string> AdapterRegistry::ListNames() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) {
    if (!entry.state.is_unloading) names.push_back(name);
  }
  return names;
}

bool AdapterRegistry::HasAdapter(absl::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(std::string(name));
  return entry != entries_.end() && !entry->second.state.is_unloading;
}

absl::StatusOr<AdapterRegistry::Entry*> AdapterRegistry::FindEntry(absl::string_view name) {
  const auto entry = entries_.find(std::string(name));
  if (entry != entries_.end() && !entry->second.state.is_unloading) return &entry->second;
  return absl::NotFoundError(absl::StrFormat(
      R"(adapter "%s" is %s)", EscapeControlCharacters(name.substr(0, kMaxNameBytes)),
      entry == entries_.end() ? "not loaded" : "being unloaded"));
}

absl::StatusOr<AdapterRegistry::Lease> AdapterRegistry::AcquireByName(absl::string_view name) {
  const std::scoped_lock lock(mutex_);
  ASSIGN_OR_RETURN(Entry* const entry, FindEntry(name));
  return CreateLease(*entry);
}

absl::StatusOr<AdapterRegistry::Lease> AdapterRegistry::AcquireById(int64_t id) {
  const std::scoped_lock lock(mutex_);
  for (auto& [name, entry] : entries_) {
    if (entry.state.identity->id == id && !entry.state.is_unloading) return CreateLease(entry);
  }
  return absl::NotFoundError(absl::StrCat("no loaded adapter has the id ", id));
}

AdapterRegistry::Lease AdapterRegistry::CreateLease(Entry& entry) {
  ++entry.state.num_open_requests;
  const auto release_lease = [this](Entry* leased_entry) {
    std::unique_lock lock(mutex_);
    --leased_entry->state.num_open_requests;
    NotifyIfIdle(*leased_entry, std::move(lock));
  };
  return {entry.state.identity, std::shared_ptr<Entry>(&entry, release_lease)};
}

void AdapterRegistry::NotifyIfIdle(Entry& entry, std::unique_lock<std::mutex> lock) {
  if (!entry.state.is_unloading || entry.state.num_open_requests > 0) return;
  auto on_idle = std::move(entry.on_idle);
  const std::shared_ptr<const AdapterIdentity> identity = entry.state.identity;
  lock.unlock();
  on_idle(*identity);
}

absl::StatusOr<AdapterSlot> AdapterRegistry::FindFreeSlot(absl::string_view name,
                                                          int64_t num_bytes) const {
  if (max_bytes_ == 0) {
    return absl::FailedPreconditionError(
        "the server has no memory for adapters; start it with `adapter_memory_bytes`");
  }
  const std::scoped_lock lock(mutex_);
  if (const auto entry = entries_.find(std::string(name)); entry != entries_.end()) {
    return absl::AlreadyExistsError(
        absl::StrFormat(R"(adapter "%s" is %s)", name,
                        entry->second.state.is_unloading ? "still unloading" : "already loaded"));
  }
  if (entries_.size() == kMaxAdapters) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", kMaxAdapters, " loaded adapters is reached"));
  }
  if (const int64_t free_bytes = max_bytes_ - CountUsedBytes(); num_bytes > free_bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        R"(adapter "%s" needs %d MiB, but only %d of the %d MiB of `adapter_memory_bytes` are free)",
        name, num_bytes >> 20, free_bytes >> 20, max_bytes_ >> 20));
  }
  std::bitset<kMaxAdapters> used_slots;
  for (const Entry& entry : std::views::values(entries_))
    used_slots.set(entry.state.identity->slot);
  AdapterSlot slot = 0;
  while (used_slots[slot]) ++slot;
  return slot;
}

void AdapterRegistry::AddAdapter(AdapterState state) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[state.identity->name];
  entry.state = std::move(state);
}

absl::Status AdapterRegistry::BeginUnload(
    absl::string_view name, std::move_only_function<void(const AdapterIdentity&)> on_idle) {
  std::unique_lock lock(mutex_);
  ASSIGN_OR_RETURN(Entry* const entry, FindEntry(name));
  entry->state.is_unloading = true;
  entry->on_idle = std::move(on_idle);
  NotifyIfIdle(*entry, std::move(lock));
  return absl::OkStatus();
}

void AdapterRegistry::RemoveAdapter(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  entries_.erase(name);
}

}  // namespace caravan
