#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kvcache/block_store.h"
#include "kvcache/tiers/block_identity.h"

namespace caravan {

// Which blocks are on the disk. It has the parent of each of its blocks, and evicts from the tenant
// with the most blocks, least recently used leaves first. No tenant becomes idle. Not thread-safe.
class DiskIndex {
 public:
  DiskIndex(int capacity, int tokens_per_block)
      : store_(capacity, /*num_host_blocks=*/0, tokens_per_block, /*logs_changes=*/true) {}

  int capacity() const { return store_.pool(kDeviceLevel).capacity(); }
  int num_blocks() const { return static_cast<int>(blocks_.size()); }
  bool Contains(const BlockDigest& digest) const { return blocks_.contains(digest); }

  // Returns the number of leading `digests` that are present, and marks those as recently used.
  int MatchPrefix(std::span<const BlockDigest> digests);

  // Evicts a block if the index is full. Returns false if the block is already present, if its
  // parent is absent, or if one of its ancestors would be evicted.
  bool InsertBlock(const BlockIdentity& identity);

  // Removes the block and its descendants. Returns false if it is absent.
  bool RemoveBlock(const BlockDigest& digest);
  // Returns false if the next block to evict is `protected_digest`, which must be a leaf.
  bool EvictOneBlock(const BlockDigest& protected_digest);
  void EvictBlocks(std::optional<absl::string_view> tenant);

  // Returns the blocks that were removed or evicted since the last call, children first.
  std::vector<BlockDigest> TakeRemovedBlocks() { return std::exchange(removed_blocks_, {}); }
  std::vector<KvEvent> TakeEvents() { return store_.TakeEvents(); }

 private:
  void ApplyStoreChanges();

  BlockStore store_;
  absl::flat_hash_map<BlockDigest, BlockId> blocks_;
  std::vector<BlockDigest> removed_blocks_;
};

}  // namespace caravan
