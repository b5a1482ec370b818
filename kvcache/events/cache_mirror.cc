#include "kvcache/events/cache_mirror.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace caravan {
namespace {

absl::Status UpdateField(BlockHash hash, absl::string_view field_name,
                         const std::optional<KvEvent::Updated::Change>& change, int& value) {
  if (!change) return absl::OkStatus();
  if (value != change->old_value) {
    return absl::DataLossError(absl::StrFormat("block %016x has %s=%d, but old_value=%d", hash,
                                               field_name, value, change->old_value));
  }
  value = change->new_value;
  return absl::OkStatus();
}

}  // namespace

absl::Status CacheMirror::ApplyEvent(const KvEvent& event) {
  last_event_id_ = event.id;
  last_event_tenant_hash_ = event.tenant_hash.value_or(0);
  return std::visit([this](const auto& change) { return this->ApplyChange(change); }, event.change);
}

absl::Status CacheMirror::ApplyChange(const KvEvent::Created& created) {
  created_ = created;
  return absl::OkStatus();
}

absl::Status CacheMirror::ApplyChange(const KvEvent::Stored& stored) {
  std::optional<BlockHash> parent_hash = stored.parent_hash;
  if (parent_hash && !entries_.contains(*parent_hash)) {
    return absl::DataLossError(absl::StrFormat("parent block %016x is not stored", *parent_hash));
  }
  for (const StoredBlock& block : stored.blocks) {
    Entry entry = {parent_hash,
                   block,
                   last_event_tenant_hash_,
                   stored.adapter,
                   parent_hash ? "" : stored.salt,
                   next_insertion_index_++};
    if (!entries_.try_emplace(block.hash, std::move(entry)).second) {
      return absl::DataLossError(absl::StrFormat("block %016x is already stored", block.hash));
    }
    if (parent_hash) ++entries_.at(*parent_hash).num_children;
    parent_hash = block.hash;
  }
  return absl::OkStatus();
}

absl::Status CacheMirror::ApplyChange(const KvEvent::Removed& removed) {
  for (const BlockHash hash : removed.hashes) {
    const auto entry = entries_.find(hash);
    if (entry == entries_.end()) {
      return absl::DataLossError(absl::StrFormat("removed block %016x is not stored", hash));
    }
    if (entry->second.num_children > 0) {
      return absl::DataLossError(absl::StrFormat("removed block %016x still has %d children", hash,
                                                 entry->second.num_children));
    }
    if (entry->second.parent_hash) --entries_.at(*entry->second.parent_hash).num_children;
    entries_.erase(entry);
  }
  return absl::OkStatus();
}

absl::Status CacheMirror::ApplyChange(const KvEvent::Updated& updated) {
  const auto entry = entries_.find(updated.hash);
  if (entry == entries_.end()) {
    return absl::DataLossError(absl::StrFormat("updated block %016x is not stored", updated.hash));
  }
  StoredBlock& block = entry->second.block;
  RETURN_IF_ERROR(UpdateField(updated.hash, "level", updated.level, block.level));
  return UpdateField(updated.hash, "priority", updated.priority, block.priority);
}

absl::Status CacheMirror::ApplyChange(const KvEvent::Cleared& /*cleared*/) {
  entries_.clear();
  return absl::OkStatus();
}

std::vector<KvEvent> CacheMirror::BuildSnapshot() const {
  std::vector<const Entry*> entries;
  entries.reserve(entries_.size());
  for (const auto& [hash, entry] : entries_) entries.push_back(&entry);
  std::ranges::sort(entries, {}, &Entry::insertion_index);

  std::vector<KvEvent> events = {{.change = created_}, {.change = KvEvent::Cleared{}}};
  for (const Entry* entry : entries) {
    AppendStoredEvent(entry->parent_hash, entry->block, entry->tenant_hash, events, entry->adapter,
                      entry->salt);
  }
  for (KvEvent& event : events) event.id = last_event_id_;
  return events;
}

}  // namespace caravan
