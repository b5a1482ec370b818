#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "base/ids.h"
#include "kvcache/events/kv_event.h"

namespace caravan {

// The reference counts and free lists of one tier's blocks. A free block is either empty or cached;
// a cached block has contents that can be reused. Each block that is not empty belongs to a tenant.
//
// A new block id is allocated, in increasing order, only when no previously used block is empty.
// Both this metadata and the committed memory of the blocks therefore grow with use.
class BlockPool {
 public:
  // Each tenant has an LRU queue of cached blocks for each rank. Lower ranks are evicted first.
  static constexpr int kEmptyRank = -1;  // For a block without reusable contents.

  // A tenant is idle once it has allocated no block for this long.
  static constexpr absl::Duration kTenantIdleTimeout = absl::Minutes(5);

  enum class QueueEnd { kFront, kBack };

  // An idle tenant's blocks up to `max_unprotected_rank` do not count as its fair share.
  BlockPool(BlockId first_block, int capacity, int max_unprotected_rank)
      : first_block_(first_block),
        capacity_(capacity),
        max_unprotected_rank_(max_unprotected_rank) {}
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;

  int capacity() const { return capacity_; }
  int num_free_blocks() const { return capacity_ - num_referenced_blocks_; }
  int num_cached_blocks() const { return num_cached_blocks_; }
  bool has_empty_block() const { return num_cached_blocks_ < num_free_blocks(); }

  int GetRefCount(BlockId block) const { return GetEntry(block).ref_count; }
  int GetRank(BlockId free_block) const { return GetEntry(free_block).rank; }

  // `block` must not be empty. The returned name is valid until `block` becomes empty.
  absl::string_view GetTenant(BlockId block) const { return GetEntry(block).tenant->name; }
  TenantHash GetTenantHash(BlockId block) const { return GetEntry(block).tenant->hash; }

  int CountReferencedBlocks(absl::string_view tenant) const;

  // Marks the tenants that have reached kTenantIdleTimeout as idle. `now` must not decrease.
  void AdvanceTime(absl::Time now);

  // Returns the next block to evict, or kNoBlock if none is cached. It is an unprotected block of
  // an idle tenant, or else belongs to the tenant with the most blocks, referenced ones included.
  BlockId FindEvictionCandidate() const;

  // Returns the first cached block of `tenant` at `min_rank` or above, or kNoBlock.
  BlockId FindCachedBlock(absl::string_view tenant, int min_rank = 0) const;

  // Returns a block with a reference count of 1. Requires has_empty_block().
  BlockId AllocateEmptyBlock(absl::string_view tenant);

  // `block` must be referenced or cached.
  void AddRef(BlockId block);

  // If the reference count reaches 0, appends `block` to the queue of `rank`.
  void ReleaseRef(BlockId block, int rank);

  void RequeueBlock(BlockId cached_block, int rank, QueueEnd queue_end);

  // `expected_ref_counts` is indexed by block id.
  absl::Status CheckInvariants(const std::vector<int>& expected_ref_counts) const;
  std::vector<BlockId> ListCachedBlocks() const;

 private:
  struct Queue {
    BlockId front = kNoBlock;
    BlockId back = kNoBlock;
  };

  // (Has an unprotected block, num_blocks, hash). Eviction selects the tenant with the largest key.
  using EvictionKey = std::tuple<bool, int, TenantHash>;

  // Exists while the tenant has a block in this pool.
  struct TenantBlocks {
    std::string name;
    TenantHash hash = 0;
    int num_blocks = 0;  // Referenced or cached.
    int num_cached_blocks = 0;
    absl::Time last_allocation_time;
    bool is_idle = false;
    absl::btree_map<int, Queue> queue_by_rank;  // No queue is empty.
    std::optional<EvictionKey> eviction_key;    // Unset if absent from eviction_order_.
  };
  using TenantList = std::list<TenantBlocks>;

  struct Entry {
    int ref_count = 0;
    int rank = kEmptyRank;
    BlockId previous = kNoBlock;  // Links in the tenant's queue of `rank`.
    BlockId next = kNoBlock;
    TenantBlocks* tenant = nullptr;  // Null if the block is empty.
  };

  Entry& GetEntry(BlockId block) { return entries_[block - first_block_]; }
  const Entry& GetEntry(BlockId block) const { return entries_[block - first_block_]; }
  TenantList& GetTenantList(const TenantBlocks& tenant) {
    return tenant.is_idle ? idle_tenants_ : active_tenants_;
  }
  TenantBlocks& ActivateTenant(absl::string_view name);
  void LinkBlock(BlockId block, int rank, QueueEnd queue_end);
  void UnlinkBlock(BlockId block);
  std::optional<EvictionKey> ComputeEvictionKey(const TenantBlocks& tenant) const;
  void UpdateTenant(TenantBlocks& tenant);  // Destroys `tenant` if its num_blocks is 0.
  absl::Status CheckTenants() const;

  const BlockId first_block_;
  const int capacity_;
  const int max_unprotected_rank_;
  int num_referenced_blocks_ = 0;
  int num_cached_blocks_ = 0;
  std::vector<Entry> entries_;  // One for each block that has ever been allocated.
  std::vector<BlockId> empty_blocks_;

  absl::Time now_;
  TenantList active_tenants_;  // By last_allocation_time.
  TenantList idle_tenants_;
  absl::flat_hash_map<absl::string_view, TenantList::iterator> tenant_by_name_;
  absl::btree_map<EvictionKey, const TenantBlocks*> eviction_order_;  // Tenants with cached blocks.
};

}  // namespace caravan
