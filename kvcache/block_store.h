#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kvcache/block_pool.h"
#include "kvcache/events/kv_event.h"
#include "kvcache/prefix_tree.h"
#include "kvcache/tiers/block_identity.h"

namespace caravan {

inline constexpr int kDefaultBlockPriority = 35;
inline constexpr int kMaxBlockPriority = 100;
// A block with a lower priority is neither offloaded to the host nor written to disk.
inline constexpr int kMinOffloadPriority = 30;

// Per-block operations on the device and host tiers: reference counts, registration in the prefix
// tree, eviction and offloading. Host block ids follow the device's. Every change to a full
// registered block is made here and emits a KvEvent.
//
// BlockPool selects the tenant to evict from. Among that tenant's blocks, the order is lowest
// priority first, then least recently used, and leaves before parents.
class BlockStore {
 public:
  // TakeChanges requires `logs_changes`.
  BlockStore(int num_device_blocks, int num_host_blocks, int tokens_per_block, bool logs_changes);

  const PrefixTree& tree() const { return tree_; }
  const BlockPool& pool(int level) const { return pools_[level]; }
  int64_t num_offloaded_blocks() const { return num_offloaded_blocks_; }

  int GetLevel(BlockId block) const {
    return block < pools_[kDeviceLevel].capacity() ? kDeviceLevel : kHostLevel;
  }
  int GetRefCount(BlockId block) const { return pools_[GetLevel(block)].GetRefCount(block); }
  absl::string_view GetTenant(BlockId block) const {
    return pools_[GetLevel(block)].GetTenant(block);
  }

  // Returns an empty block with one reference, evicting if needed. `level` must have a free block.
  BlockId AllocateBlock(int level, absl::string_view tenant);
  // Returns the block that AllocateBlock would evict next. `level` must have a cached block.
  BlockId SelectEvictionVictim(int level);
  void AddRef(BlockId block) { GetPool(block).AddRef(block); }
  void ReleaseRef(BlockId block);

  // Inserts a referenced block into the prefix tree. `key` must not be registered.
  void RegisterBlock(BlockId block, const BlockKey& key, int priority,
                     std::shared_ptr<const AdapterIdentity> adapter);

  // Removes `root` and its descendants from the prefix tree. Existing references stay valid.
  void UnregisterSubtree(BlockId root);

  // Evicts the unreferenced blocks of `tenant`, or of all tenants.
  void EvictCachedBlocks(std::optional<absl::string_view> tenant);

  // `destination` replaces `source` in the prefix tree. Both must be referenced, and `destination`
  // must not be registered.
  void MoveRegistration(BlockId source, BlockId destination);

  // Queues a copy of the keys and values for the next batch.
  void EnqueueCopy(BlockId source, BlockId destination) {
    copies_.push_back({source, destination});
  }

  // At `expiry_time`, the priority reverts to kDefaultBlockPriority.
  void SetPriority(BlockId block, int priority, absl::Time expiry_time);
  absl::Time next_expiry_time() const {
    return expiry_queue_.empty() ? absl::InfiniteFuture() : expiry_queue_.begin()->first;
  }

  // Expires priorities and tenants' activity up to `now`.
  void BeginStep(absl::Time now);

  // A block registered since the last BeginStep is pending a write: the next batch's copies run
  // before its contents exist, so it cannot be the source of a copy.
  bool IsPendingWrite(BlockId block) const { return metadata_[block].write_step == step_index_; }
  void MarkPendingWrite(BlockId block) { metadata_[block].write_step = step_index_; }

  void TakeCopies(std::vector<BlockCopy>& copies);
  std::vector<KvEvent> TakeEvents() { return std::exchange(events_, {}); }
  std::vector<BlockChange> TakeChanges() { return std::exchange(changes_, {}); }

  // Returns Stored events for all full registered blocks, built from the blocks' current state.
  std::vector<KvEvent> BuildSnapshot() const;

  // `expected_ref_counts` is indexed by block id.
  absl::Status CheckInvariants(const std::vector<int>& expected_ref_counts) const;

 private:
  struct BlockMetadata {
    BlockHash hash = 0;
    int priority = kDefaultBlockPriority;
    absl::Time expiry_time = absl::InfiniteFuture();
    int64_t write_step = 0;
    std::array<int, 2> num_children_by_level = {};
    std::shared_ptr<const AdapterIdentity> adapter;
    std::shared_ptr<const BlockIdentity> identity;  // Null unless it is full and logs_changes_.
  };

  BlockPool& GetPool(BlockId block) { return pools_[GetLevel(block)]; }
  TenantHash GetTenantHash(BlockId block) const {
    return pools_[GetLevel(block)].GetTenantHash(block);
  }
  bool IsFull(BlockId block) const {
    return tree_.GetKey(block).tokens.size() == tokens_per_block_;
  }
  // True if `block` has no children in its own tier.
  bool IsLeaf(BlockId block) const {
    return metadata_[block].num_children_by_level[GetLevel(block)] == 0;
  }

  bool IsOutsideSlidingWindow(BlockId block) const;
  bool ShouldOffload(BlockId block);
  void OffloadBlock(BlockId block);
  void UnregisterLeaf(BlockId block);
  void UpdateParentChildCount(BlockId child, int delta);
  void SetExpiryTime(BlockId block, absl::Time expiry_time);
  std::shared_ptr<const BlockIdentity> CreateIdentity(BlockId block) const;
  void AppendBlockEvent(BlockId block, std::vector<KvEvent>& events) const;
  // Returns `root` and its descendants, parents first. For kNoBlock, returns all registered blocks.
  std::vector<BlockId> ListSubtree(BlockId root) const;
  absl::Status CheckCachedBlock(BlockId block) const;
  absl::Status CheckRegisteredBlock(BlockId block) const;

  const int tokens_per_block_;
  const bool logs_changes_;
  std::array<BlockPool, 2> pools_;
  PrefixTree tree_;
  std::vector<BlockMetadata> metadata_;  // [blocks] Valid only for registered blocks.
  absl::btree_set<std::pair<absl::Time, BlockId>> expiry_queue_;
  int64_t step_index_ = 0;
  int64_t num_offloaded_blocks_ = 0;
  std::vector<BlockCopy> copies_;
  std::vector<KvEvent> events_;
  std::vector<BlockChange> changes_;
};

}  // namespace caravan
