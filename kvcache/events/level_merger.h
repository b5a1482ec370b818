#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kvcache/events/kv_event.h"

namespace caravan {

// Combines the events of the memory tiers with those of the disk tier, which has its own copy of a
// block. In the result, a block has the level of its fastest copy and is removed with its last one.
class LevelMerger {
 public:
  explicit LevelMerger(int num_disk_blocks) : num_disk_blocks_(num_disk_blocks) {}

  std::vector<KvEvent> MergeEvents(std::span<const KvEvent> memory_events,
                                   std::span<const KvEvent> disk_events);

 private:
  enum class Source { kMemory, kDisk };

  struct Entry {
    int level;
    int priority;
    bool is_on_disk = false;
    TenantHash tenant_hash;
    int64_t insertion_index;  // Lower than that of any child.
  };

  void ApplyEvent(Source source, const KvEvent& event);
  void AddCopies(Source source, const KvEvent::Stored& stored, TenantHash tenant_hash);
  void RemoveCopy(Source source, BlockHash hash);
  void RemoveAllCopies(Source source);
  void UpdateBlock(BlockHash hash, int level, int priority);

  const int num_disk_blocks_;
  absl::flat_hash_map<BlockHash, Entry> entries_;
  int64_t next_insertion_index_ = 0;
  std::vector<KvEvent> merged_events_;
};

}  // namespace caravan
