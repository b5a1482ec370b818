#include "kvcache/block_store.h"

#include <algorithm>
#include <ranges>

#include "base/status.h"

namespace caravan {
namespace {

// A parent that reaches the front of its queue moves to this rank until it becomes a leaf. A block
// is evicted from this rank only if it has a referenced descendant, as under a sliding window.
constexpr int kParentRank = kMaxBlockPriority + 1;

}  // namespace

BlockStore::BlockStore(int num_device_blocks, int num_host_blocks, int tokens_per_block,
                       bool logs_changes)
    : tokens_per_block_(tokens_per_block),
      logs_changes_(logs_changes),
      pools_{BlockPool(0, num_device_blocks, kDefaultBlockPriority),
             BlockPool(num_device_blocks, num_host_blocks, kDefaultBlockPriority)},
      tree_(tokens_per_block) {
  KvEvent::Created created = {{num_device_blocks}, tokens_per_block};
  if (num_host_blocks > 0) created.num_blocks_per_level.push_back(num_host_blocks);
  events_.push_back({.change = created});
}

BlockId BlockStore::AllocateBlock(int level, absl::string_view tenant) {
  while (!pools_[level].has_empty_block()) {
    const BlockId victim = SelectEvictionVictim(level);
    if (level == kDeviceLevel && ShouldOffload(victim)) {
      OffloadBlock(victim);
    } else {
      UnregisterSubtree(victim);
    }
  }
  const BlockId block = pools_[level].AllocateEmptyBlock(tenant);
  if (block >= metadata_.size()) metadata_.resize(block + 1);
  return block;
}

BlockId BlockStore::SelectEvictionVictim(int level) {
  BlockPool& pool = pools_[level];
  while (true) {
    const BlockId block = pool.FindEvictionCandidate();
    if (pool.GetRank(block) == kParentRank) return block;
    if (IsLeaf(block)) {
      const BlockId parent = pool.FindCachedBlock(pool.GetTenant(block), kParentRank);
      const bool parent_has_lower_priority =
          parent != kNoBlock && metadata_[parent].priority < metadata_[block].priority;
      return parent_has_lower_priority && IsOutsideSlidingWindow(parent) ? parent : block;
    }
    pool.RequeueBlock(block, kParentRank, BlockPool::QueueEnd::kBack);
  }
}

// True if a single-child chain leads from the free `block` to a referenced block. Evicting other
// blocks can then never make `block` a leaf.
bool BlockStore::IsOutsideSlidingWindow(BlockId block) const {
  while (GetRefCount(block) == 0 && tree_.GetChildren(block).size() == 1) {
    block = *tree_.GetChildren(block).begin();
  }
  return GetRefCount(block) > 0;
}

bool BlockStore::ShouldOffload(BlockId block) {
  const int priority = metadata_[block].priority;
  const BlockPool& host_pool = pools_[kHostLevel];
  if (priority < kMinOffloadPriority || host_pool.num_free_blocks() == 0) return false;
  if (host_pool.has_empty_block()) return true;
  // Discarding the block would also discard its children on the host.
  if (metadata_[block].num_children_by_level[kHostLevel] > 0) return true;
  // Priorities are compared only within a tenant.
  const BlockId host_victim = SelectEvictionVictim(kHostLevel);
  return GetTenant(host_victim) != GetTenant(block) || metadata_[host_victim].priority <= priority;
}

void BlockStore::OffloadBlock(BlockId block) {
  AddRef(block);
  const BlockId host_block = AllocateBlock(kHostLevel, GetTenant(block));
  if (tree_.Contains(block)) {  // The allocation may have evicted an ancestor.
    EnqueueCopy(block, host_block);
    MoveRegistration(block, host_block);
    ++num_offloaded_blocks_;
  }
  ReleaseRef(block);
  ReleaseRef(host_block);
}

void BlockStore::ReleaseRef(BlockId block) {
  const int rank = tree_.Contains(block) ? metadata_[block].priority : BlockPool::kEmptyRank;
  GetPool(block).ReleaseRef(block, rank);
}

void BlockStore::RegisterBlock(BlockId block, const BlockKey& key, int priority,
                               std::shared_ptr<const AdapterIdentity> adapter) {
  tree_.InsertBlock(block, key);
  metadata_[block] = {
      .priority = priority, .write_step = step_index_, .adapter = std::move(adapter)};
  UpdateParentChildCount(block, 1);
  if (!IsFull(block)) return;
  const BlockHash parent_hash = key.parent == kNoBlock ? 0 : metadata_[key.parent].hash;
  metadata_[block].hash = HashBlock(parent_hash, key.salt, key.tokens);
  AppendBlockEvent(block, events_);
  if (!logs_changes_) return;
  metadata_[block].identity = CreateIdentity(block);
  changes_.push_back({metadata_[block].identity, block});
}

std::shared_ptr<const BlockIdentity> BlockStore::CreateIdentity(BlockId block) const {
  const auto [parent, salt, tokens] = tree_.GetKey(block);
  const BlockDigest& parent_digest =
      parent == kNoBlock ? kNoParentDigest : metadata_[parent].identity->digest;
  return std::make_shared<BlockIdentity>(
      BlockIdentity{.digest = ComputeBlockDigest(parent_digest, salt, tokens),
                    .parent_digest = parent_digest,
                    .salt = std::string(salt),
                    .tokens = {tokens.begin(), tokens.end()},
                    .tenant = std::string(GetTenant(block)),
                    .adapter = metadata_[block].adapter,
                    .priority = metadata_[block].priority});
}

void BlockStore::UnregisterSubtree(BlockId root) {
  if (tree_.GetChildren(root).empty()) return UnregisterLeaf(root);
  const std::vector<BlockId> blocks = ListSubtree(root);
  for (const BlockId block : std::views::reverse(blocks)) UnregisterLeaf(block);
}

void BlockStore::UnregisterLeaf(BlockId block) {
  if (IsFull(block)) AppendRemovedEvent(metadata_[block].hash, GetTenantHash(block), events_);
  if (auto& identity = metadata_[block].identity)
    changes_.push_back({std::move(identity), kNoBlock});
  SetExpiryTime(block, absl::InfiniteFuture());
  UpdateParentChildCount(block, -1);
  tree_.EraseBlock(block);
  if (GetRefCount(block) == 0) {
    GetPool(block).RequeueBlock(block, BlockPool::kEmptyRank, BlockPool::QueueEnd::kBack);
  }
}

void BlockStore::EvictCachedBlocks(std::optional<absl::string_view> tenant) {
  const size_t num_earlier_events = events_.size();
  for (const BlockPool& pool : pools_) {
    while (true) {
      const BlockId block = tenant ? pool.FindCachedBlock(*tenant) : pool.FindEvictionCandidate();
      if (block == kNoBlock) break;
      UnregisterSubtree(block);
    }
  }
  // If the tree is empty, one Cleared event replaces the Removed events.
  if (!tree_.GetChildren(kNoBlock).empty()) return;
  events_.resize(num_earlier_events);
  events_.push_back({.change = KvEvent::Cleared{}});
}

void BlockStore::MoveRegistration(BlockId source, BlockId destination) {
  const absl::Time expiry_time = metadata_[source].expiry_time;
  SetExpiryTime(source, absl::InfiniteFuture());
  UpdateParentChildCount(source, -1);
  tree_.ReplaceBlock(source, destination);
  metadata_[destination] = metadata_[source];
  UpdateParentChildCount(destination, 1);
  SetExpiryTime(destination, expiry_time);
  if (!IsFull(destination)) return;
  if (logs_changes_) changes_.push_back({std::move(metadata_[source].identity), destination});
  events_.push_back(
      {.change = KvEvent::Updated{.hash = metadata_[destination].hash,
                                  .level = {{GetLevel(source), GetLevel(destination)}}},
       .tenant_hash = GetTenantHash(destination)});
}

void BlockStore::UpdateParentChildCount(BlockId child, int delta) {
  const BlockId parent = tree_.GetKey(child).parent;
  if (parent == kNoBlock) return;
  metadata_[parent].num_children_by_level[GetLevel(child)] += delta;
  BlockPool& pool = GetPool(parent);
  if (pool.GetRefCount(parent) == 0 && pool.GetRank(parent) == kParentRank && IsLeaf(parent)) {
    pool.RequeueBlock(parent, metadata_[parent].priority, BlockPool::QueueEnd::kFront);
  }
}

void BlockStore::SetPriority(BlockId block, int priority, absl::Time expiry_time) {
  SetExpiryTime(block, expiry_time);
  const int old_priority = std::exchange(metadata_[block].priority, priority);
  if (old_priority == priority) return;
  if (GetRefCount(block) == 0) {
    GetPool(block).RequeueBlock(block, priority, BlockPool::QueueEnd::kBack);
  }
  if (!IsFull(block)) return;
  events_.push_back({.change = KvEvent::Updated{.hash = metadata_[block].hash,
                                                .priority = {{old_priority, priority}}},
                     .tenant_hash = GetTenantHash(block)});
}

void BlockStore::SetExpiryTime(BlockId block, absl::Time expiry_time) {
  expiry_queue_.erase({std::exchange(metadata_[block].expiry_time, expiry_time), block});
  if (expiry_time != absl::InfiniteFuture()) expiry_queue_.insert({expiry_time, block});
}

void BlockStore::BeginStep(absl::Time now) {
  ++step_index_;
  for (BlockPool& pool : pools_) pool.AdvanceTime(now);
  while (next_expiry_time() <= now) {
    SetPriority(expiry_queue_.begin()->second, kDefaultBlockPriority, absl::InfiniteFuture());
  }
}

void BlockStore::TakeCopies(std::vector<BlockCopy>& copies) {
  copies.append_range(copies_);
  copies_.clear();
}

void BlockStore::AppendBlockEvent(BlockId block, std::vector<KvEvent>& events) const {
  const BlockKey key = tree_.GetKey(block);
  AppendStoredEvent(
      key.parent == kNoBlock ? std::nullopt : std::optional(metadata_[key.parent].hash),
      {.hash = metadata_[block].hash,
       .tokens = {key.tokens.begin(), key.tokens.end()},
       .level = GetLevel(block),
       .priority = metadata_[block].priority},
      GetTenantHash(block), events, metadata_[block].adapter, key.salt);
}

std::vector<BlockId> BlockStore::ListSubtree(BlockId root) const {
  std::vector<BlockId> blocks = {root};
  for (size_t i = 0; i < blocks.size(); ++i) {
    const PrefixTree::Children& children = tree_.GetChildren(blocks[i]);
    blocks.append_range(children);
  }
  if (root == kNoBlock) blocks.erase(blocks.begin());
  return blocks;
}

std::vector<KvEvent> BlockStore::BuildSnapshot() const {
  std::vector<KvEvent> events;
  for (const BlockId block : ListSubtree(kNoBlock)) {
    if (IsFull(block)) AppendBlockEvent(block, events);
  }
  return events;
}

absl::Status BlockStore::CheckCachedBlock(BlockId block) const {
  if (!tree_.Contains(block)) {
    return absl::InternalError(absl::StrFormat("block %d is cached but not registered", block));
  }
  const int rank = pool(GetLevel(block)).GetRank(block);
  if (rank == kParentRank && IsLeaf(block)) {
    return absl::InternalError(absl::StrFormat("block %d is a leaf but has kParentRank", block));
  }
  if (rank != kParentRank && rank != metadata_[block].priority) {
    return absl::InternalError(absl::StrFormat("block %d has rank=%d but priority=%d", block, rank,
                                               metadata_[block].priority));
  }
  return absl::OkStatus();
}

absl::Status BlockStore::CheckRegisteredBlock(BlockId block) const {
  if (!tree_.Contains(block)) {
    return absl::InternalError(absl::StrFormat("block %d is a child but has no tokens", block));
  }
  if (const BlockId match = tree_.FindLongestMatch(tree_.GetKey(block)).block; match != block) {
    return absl::InternalError(absl::StrFormat("the key of block %d finds block %d", block, match));
  }
  if (GetRefCount(block) == 0 && pool(GetLevel(block)).GetRank(block) == BlockPool::kEmptyRank) {
    return absl::InternalError(absl::StrFormat("block %d is registered but empty", block));
  }
  if (const BlockId parent = tree_.GetKey(block).parent;
      parent != kNoBlock && GetTenant(parent) != GetTenant(block)) {
    return absl::InternalError(
        absl::StrFormat("block %d has tenant \"%s\", but its parent %d has tenant \"%s\"", block,
                        GetTenant(block), parent, GetTenant(parent)));
  }
  std::array<int, 2> expected = {};
  for (const BlockId child : tree_.GetChildren(block)) ++expected[GetLevel(child)];
  if (const std::array<int, 2>& actual = metadata_[block].num_children_by_level;
      actual != expected) {
    return absl::InternalError(
        absl::StrFormat("block %d has num_children_by_level={%d, %d}, expected {%d, %d}", block,
                        actual[0], actual[1], expected[0], expected[1]));
  }
  return absl::OkStatus();
}

absl::Status BlockStore::CheckInvariants(const std::vector<int>& expected_ref_counts) const {
  for (const BlockPool& pool : pools_) {
    RETURN_IF_ERROR(pool.CheckInvariants(expected_ref_counts));
    for (const BlockId block : pool.ListCachedBlocks()) RETURN_IF_ERROR(CheckCachedBlock(block));
  }
  const std::vector<BlockId> reachable_blocks = ListSubtree(kNoBlock);
  for (const BlockId block : reachable_blocks) RETURN_IF_ERROR(CheckRegisteredBlock(block));

  size_t num_registered_blocks = 0;
  for (BlockId block = 0; block < metadata_.size(); ++block) {
    if (tree_.Contains(block)) ++num_registered_blocks;
  }
  if (num_registered_blocks != reachable_blocks.size()) {
    return absl::InternalError(
        absl::StrFormat("%d blocks are registered, but %d are reachable from the roots",
                        num_registered_blocks, reachable_blocks.size()));
  }
  return absl::OkStatus();
}

}  // namespace caravan
