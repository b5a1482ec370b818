#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "kvcache/events/kv_event.h"

namespace caravan {

// A replica of the cache's index, built only from its events.
class CacheMirror {
 public:
  // Returns DATA_LOSS if `event` is inconsistent with the earlier events.
  absl::Status ApplyEvent(const KvEvent& event);

  // Returns events that replicate this mirror's state: Created, Cleared, and every block.
  std::vector<KvEvent> BuildSnapshot() const;

  // Compares the blocks, their parents, their adapters and their salts.
  bool operator==(const CacheMirror& other) const { return entries_ == other.entries_; }

 private:
  struct Entry {
    bool operator==(const Entry& other) const {
      return parent_hash == other.parent_hash && block == other.block &&
             adapter_id() == other.adapter_id() && salt == other.salt;
    }
    int64_t adapter_id() const { return adapter == nullptr ? 0 : adapter->id; }

    std::optional<BlockHash> parent_hash;
    StoredBlock block;
    TenantHash tenant_hash;
    std::shared_ptr<const AdapterIdentity> adapter;
    std::string salt;
    int64_t insertion_index;  // Lower than that of any child.
    int num_children = 0;
  };

  absl::Status ApplyChange(const KvEvent::Created& created);
  absl::Status ApplyChange(const KvEvent::Stored& stored);
  absl::Status ApplyChange(const KvEvent::Removed& removed);
  absl::Status ApplyChange(const KvEvent::Updated& updated);
  absl::Status ApplyChange(const KvEvent::Cleared& cleared);

  KvEvent::Created created_{};
  absl::flat_hash_map<BlockHash, Entry> entries_;
  int64_t next_insertion_index_ = 0;
  int64_t last_event_id_ = 0;
  TenantHash last_event_tenant_hash_ = 0;
};

}  // namespace caravan
