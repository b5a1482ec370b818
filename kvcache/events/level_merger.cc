#include "kvcache/events/level_merger.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>
#include <variant>

#include "kvcache/block_store.h"

namespace caravan {

// The disk's events are last, because a block may be written before its first event is merged.
std::vector<KvEvent> LevelMerger::MergeEvents(std::span<const KvEvent> memory_events,
                                              std::span<const KvEvent> disk_events) {
  for (const KvEvent& event : memory_events) ApplyEvent(Source::kMemory, event);
  for (const KvEvent& event : disk_events) ApplyEvent(Source::kDisk, event);
  return std::exchange(merged_events_, {});
}

void LevelMerger::ApplyEvent(Source source, const KvEvent& event) {
  if (const auto* stored = std::get_if<KvEvent::Stored>(&event.change)) {
    AddCopies(source, *stored, *event.tenant_hash);
  } else if (const auto* removed = std::get_if<KvEvent::Removed>(&event.change)) {
    for (const BlockHash hash : removed->hashes) RemoveCopy(source, hash);
  } else if (std::holds_alternative<KvEvent::Cleared>(event.change)) {
    RemoveAllCopies(source);
  } else if (const auto* updated = std::get_if<KvEvent::Updated>(&event.change)) {
    const auto entry = entries_.find(updated->hash);
    if (entry == entries_.end()) return;  // As in RemoveCopy.
    UpdateBlock(updated->hash, updated->level ? updated->level->new_value : entry->second.level,
                updated->priority ? updated->priority->new_value : entry->second.priority);
  } else if (source == Source::kMemory) {
    KvEvent::Created created = std::get<KvEvent::Created>(event.change);
    created.num_blocks_per_level.resize(kDiskLevel);
    created.num_blocks_per_level.push_back(num_disk_blocks_);
    merged_events_.push_back({.change = std::move(created)});
  }
}

void LevelMerger::AddCopies(Source source, const KvEvent::Stored& stored, TenantHash tenant_hash) {
  std::optional<BlockHash> parent_hash = stored.parent_hash;
  for (StoredBlock block : stored.blocks) {
    const BlockHash hash = block.hash;
    if (source == Source::kDisk) block.level = kDiskLevel;
    const auto [entry, is_new] = entries_.try_emplace(
        hash, Entry{block.level, block.priority,
                    /*is_on_disk=*/false, tenant_hash, next_insertion_index_++});
    entry->second.is_on_disk |= source == Source::kDisk;
    if (is_new) {
      AppendStoredEvent(parent_hash, std::move(block), tenant_hash, merged_events_, stored.adapter,
                        parent_hash ? absl::string_view() : stored.salt);
    } else if (source == Source::kMemory) {
      UpdateBlock(hash, block.level, block.priority);
    }
    parent_hash = hash;
  }
}

void LevelMerger::RemoveCopy(Source source, BlockHash hash) {
  const auto entry = entries_.find(hash);
  if (entry == entries_.end()) return;  // Another block had the same 64-bit hash.
  if (source == Source::kDisk) {
    entry->second.is_on_disk = false;
    if (entry->second.level != kDiskLevel) return;
  } else if (entry->second.is_on_disk) {
    return UpdateBlock(hash, kDiskLevel, kDefaultBlockPriority);
  }
  AppendRemovedEvent(hash, entry->second.tenant_hash, merged_events_);
  entries_.erase(entry);
}

void LevelMerger::RemoveAllCopies(Source source) {
  std::vector<std::pair<int64_t, BlockHash>> copies;
  bool has_other_copies = false;
  for (const auto& [hash, entry] : entries_) {
    const bool is_in_memory = entry.level != kDiskLevel;
    has_other_copies |= source == Source::kDisk ? is_in_memory : entry.is_on_disk;
    if (source == Source::kDisk ? entry.is_on_disk : is_in_memory) {
      copies.emplace_back(entry.insertion_index, hash);
    }
  }
  if (!has_other_copies) {
    entries_.clear();
    merged_events_.push_back({.change = KvEvent::Cleared{}});
    return;
  }
  std::ranges::sort(copies, std::greater());
  for (const BlockHash hash : std::views::values(copies)) RemoveCopy(source, hash);
}

void LevelMerger::UpdateBlock(BlockHash hash, int level, int priority) {
  Entry& entry = entries_.at(hash);
  KvEvent::Updated updated = {.hash = hash};
  if (level != entry.level) updated.level = {std::exchange(entry.level, level), level};
  if (priority != entry.priority) {
    updated.priority = {std::exchange(entry.priority, priority), priority};
  }
  merged_events_.push_back({.change = updated, .tenant_hash = entry.tenant_hash});
}

}  // namespace caravan
