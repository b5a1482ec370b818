#include "kvcache/tiers/disk_index.h"

#include <algorithm>

namespace caravan {

// A parent is never evicted before its children, so only the last block needs to be requeued.
int DiskIndex::MatchPrefix(std::span<const BlockDigest> digests) {
  const int num_matched_blocks =
      std::ranges::partition_point(digests, [&](const auto& digest) { return Contains(digest); }) -
      digests.begin();
  if (num_matched_blocks == 0) return 0;
  const BlockId last_block = blocks_.at(digests[num_matched_blocks - 1]);
  store_.AddRef(last_block);
  store_.ReleaseRef(last_block);
  return num_matched_blocks;
}

bool DiskIndex::InsertBlock(const BlockIdentity& identity) {
  if (Contains(identity.digest)) return false;
  if (!identity.is_root() && !Contains(identity.parent_digest)) return false;
  const BlockId parent = identity.is_root() ? kNoBlock : blocks_.at(identity.parent_digest);
  if (parent != kNoBlock && store_.GetTenant(parent) != identity.tenant) return false;

  if (parent != kNoBlock) store_.AddRef(parent);
  // The victim has children only if it is an ancestor of the referenced `parent`.
  const BlockPool& pool = store_.pool(kDeviceLevel);
  const bool has_capacity =
      pool.has_empty_block() ||
      (pool.num_cached_blocks() > 0 &&
       store_.tree().GetChildren(store_.SelectEvictionVictim(kDeviceLevel)).empty());
  if (has_capacity) {
    const BlockId block = store_.AllocateBlock(kDeviceLevel, identity.tenant);
    store_.RegisterBlock(block, {parent, identity.salt, identity.tokens}, kDefaultBlockPriority,
                         identity.adapter);
    store_.ReleaseRef(block);
  }
  if (parent != kNoBlock) store_.ReleaseRef(parent);
  ApplyStoreChanges();
  return has_capacity;
}

bool DiskIndex::RemoveBlock(const BlockDigest& digest) {
  if (!Contains(digest)) return false;
  store_.UnregisterSubtree(blocks_.at(digest));
  ApplyStoreChanges();
  return true;
}

bool DiskIndex::EvictOneBlock(const BlockDigest& protected_digest) {
  if (!Contains(protected_digest)) return false;
  const BlockId victim = store_.SelectEvictionVictim(kDeviceLevel);
  if (victim == blocks_.at(protected_digest)) return false;
  store_.UnregisterSubtree(victim);
  ApplyStoreChanges();
  return true;
}

void DiskIndex::EvictBlocks(std::optional<absl::string_view> tenant) {
  store_.EvictCachedBlocks(tenant);
  ApplyStoreChanges();
}

void DiskIndex::ApplyStoreChanges() {
  for (const auto& [identity, block] : store_.TakeChanges()) {
    if (block == kNoBlock) {
      blocks_.erase(identity->digest);
      removed_blocks_.push_back(identity->digest);
    } else {
      blocks_.emplace(identity->digest, block);
    }
  }
}

}  // namespace caravan
