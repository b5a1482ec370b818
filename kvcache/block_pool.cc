#include "kvcache/block_pool.h"

#include <iterator>

#include "absl/strings/str_format.h"

namespace caravan {

int BlockPool::CountReferencedBlocks(absl::string_view tenant) const {
  const auto entry = tenant_by_name_.find(tenant);
  if (entry == tenant_by_name_.end()) return 0;
  return entry->second->num_blocks - entry->second->num_cached_blocks;
}

void BlockPool::AdvanceTime(absl::Time now) {
  now_ = now;
  while (!active_tenants_.empty() &&
         now - active_tenants_.front().last_allocation_time >= kTenantIdleTimeout) {
    idle_tenants_.splice(idle_tenants_.end(), active_tenants_, active_tenants_.begin());
    idle_tenants_.back().is_idle = true;
    UpdateTenant(idle_tenants_.back());
  }
}

BlockId BlockPool::FindEvictionCandidate() const {
  if (eviction_order_.empty()) return kNoBlock;
  return eviction_order_.rbegin()->second->queue_by_rank.begin()->second.front;
}

BlockId BlockPool::FindCachedBlock(absl::string_view tenant, int min_rank) const {
  const auto entry = tenant_by_name_.find(tenant);
  if (entry == tenant_by_name_.end()) return kNoBlock;
  const auto queue = entry->second->queue_by_rank.lower_bound(min_rank);
  return queue == entry->second->queue_by_rank.end() ? kNoBlock : queue->second.front;
}

BlockId BlockPool::AllocateEmptyBlock(absl::string_view tenant) {
  if (empty_blocks_.empty()) {
    empty_blocks_.push_back(first_block_ + std::ssize(entries_));
    entries_.emplace_back();
  }
  const BlockId block = empty_blocks_.back();
  empty_blocks_.pop_back();
  Entry& entry = GetEntry(block);
  entry.ref_count = 1;
  entry.tenant = &ActivateTenant(tenant);
  ++num_referenced_blocks_;
  ++entry.tenant->num_blocks;
  UpdateTenant(*entry.tenant);
  return block;
}

BlockPool::TenantBlocks& BlockPool::ActivateTenant(absl::string_view name) {
  if (const auto entry = tenant_by_name_.find(name); entry != tenant_by_name_.end()) {
    active_tenants_.splice(active_tenants_.end(), GetTenantList(*entry->second), entry->second);
  } else {
    active_tenants_.push_back({.name = std::string(name), .hash = HashTenant(name)});
    tenant_by_name_.emplace(active_tenants_.back().name, std::prev(active_tenants_.end()));
  }
  TenantBlocks& tenant = active_tenants_.back();
  tenant.is_idle = false;
  tenant.last_allocation_time = now_;
  return tenant;
}

void BlockPool::AddRef(BlockId block) {
  Entry& entry = GetEntry(block);
  if (entry.ref_count++ > 0) return;
  ++num_referenced_blocks_;
  UnlinkBlock(block);
  UpdateTenant(*entry.tenant);
}

void BlockPool::ReleaseRef(BlockId block, int rank) {
  if (--GetEntry(block).ref_count > 0) return;
  --num_referenced_blocks_;
  LinkBlock(block, rank, QueueEnd::kBack);
}

void BlockPool::RequeueBlock(BlockId cached_block, int rank, QueueEnd queue_end) {
  UnlinkBlock(cached_block);
  LinkBlock(cached_block, rank, queue_end);
}

void BlockPool::LinkBlock(BlockId block, int rank, QueueEnd queue_end) {
  Entry& entry = GetEntry(block);
  TenantBlocks& tenant = *entry.tenant;
  entry.rank = rank;
  if (rank == kEmptyRank) {
    empty_blocks_.push_back(block);
    entry.tenant = nullptr;
    --tenant.num_blocks;
  } else {
    Queue& queue = tenant.queue_by_rank[rank];
    entry.previous = queue_end == QueueEnd::kBack ? queue.back : kNoBlock;
    entry.next = queue_end == QueueEnd::kBack ? kNoBlock : queue.front;
    (entry.previous == kNoBlock ? queue.front : GetEntry(entry.previous).next) = block;
    (entry.next == kNoBlock ? queue.back : GetEntry(entry.next).previous) = block;
    ++num_cached_blocks_;
    ++tenant.num_cached_blocks;
  }
  UpdateTenant(tenant);
}

// The caller must then call UpdateTenant.
void BlockPool::UnlinkBlock(BlockId block) {
  const Entry& entry = GetEntry(block);
  Queue& queue = entry.tenant->queue_by_rank.at(entry.rank);
  (entry.previous == kNoBlock ? queue.front : GetEntry(entry.previous).next) = entry.next;
  (entry.next == kNoBlock ? queue.back : GetEntry(entry.next).previous) = entry.previous;
  if (queue.front == kNoBlock) entry.tenant->queue_by_rank.erase(entry.rank);
  --num_cached_blocks_;
  --entry.tenant->num_cached_blocks;
}

std::optional<BlockPool::EvictionKey> BlockPool::ComputeEvictionKey(
    const TenantBlocks& tenant) const {
  if (tenant.num_cached_blocks == 0) return std::nullopt;
  const bool has_unprotected_block =
      tenant.is_idle && tenant.queue_by_rank.begin()->first <= max_unprotected_rank_;
  return EvictionKey(has_unprotected_block, tenant.num_blocks, tenant.hash);
}

void BlockPool::UpdateTenant(TenantBlocks& tenant) {
  if (const std::optional<EvictionKey> key = ComputeEvictionKey(tenant);
      key != tenant.eviction_key) {
    // Inserting first keeps the map from freeing its only node.
    if (key) eviction_order_.emplace(*key, &tenant);
    if (tenant.eviction_key) eviction_order_.erase(*tenant.eviction_key);
    tenant.eviction_key = key;
  }
  if (tenant.num_blocks > 0) return;
  const TenantList::iterator tenant_iterator = tenant_by_name_.extract(tenant.name).mapped();
  GetTenantList(tenant).erase(tenant_iterator);
}

std::vector<BlockId> BlockPool::ListCachedBlocks() const {
  std::vector<BlockId> blocks;
  for (const auto& [key, tenant] : eviction_order_) {
    for (const auto& [rank, queue] : tenant->queue_by_rank) {
      for (BlockId block = queue.front; block != kNoBlock; block = GetEntry(block).next) {
        blocks.push_back(block);
      }
    }
  }
  return blocks;
}

absl::Status BlockPool::CheckTenants() const {
  struct BlockCounts {
    int num_blocks = 0;
    int num_cached_blocks = 0;
  };
  absl::flat_hash_map<const TenantBlocks*, BlockCounts> counts_by_tenant;
  for (const Entry& entry : entries_) {
    if (entry.tenant == nullptr) continue;
    ++counts_by_tenant[entry.tenant].num_blocks;
    counts_by_tenant[entry.tenant].num_cached_blocks += entry.ref_count == 0;
  }
  if (const size_t num_listed_tenants = active_tenants_.size() + idle_tenants_.size();
      counts_by_tenant.size() != num_listed_tenants ||
      tenant_by_name_.size() != num_listed_tenants) {
    return absl::InternalError(
        absl::StrFormat("%d tenants have blocks, but %d are listed and %d are indexed by name",
                        counts_by_tenant.size(), num_listed_tenants, tenant_by_name_.size()));
  }
  for (const auto& [tenant, expected] : counts_by_tenant) {
    if (tenant->num_blocks != expected.num_blocks ||
        tenant->num_cached_blocks != expected.num_cached_blocks) {
      return absl::InternalError(absl::StrFormat(
          "tenant \"%s\" has num_blocks=%d and num_cached_blocks=%d, expected %d and %d",
          tenant->name, tenant->num_blocks, tenant->num_cached_blocks, expected.num_blocks,
          expected.num_cached_blocks));
    }
    if (tenant->eviction_key != ComputeEvictionKey(*tenant)) {
      return absl::InternalError(absl::StrFormat(
          "tenant \"%s\" has a stale eviction_key for num_blocks=%d and num_cached_blocks=%d",
          tenant->name, tenant->num_blocks, tenant->num_cached_blocks));
    }
  }
  return absl::OkStatus();
}

absl::Status BlockPool::CheckInvariants(const std::vector<int>& expected_ref_counts) const {
  const std::vector<BlockId> cached_blocks = ListCachedBlocks();
  std::vector<int> free_list_counts(entries_.size());
  for (const BlockId block : empty_blocks_) ++free_list_counts[block - first_block_];
  for (const BlockId block : cached_blocks) ++free_list_counts[block - first_block_];

  int num_referenced_blocks = 0;
  for (BlockId block = first_block_; block < first_block_ + std::ssize(entries_); ++block) {
    const int ref_count = GetRefCount(block);
    if (ref_count != expected_ref_counts[block]) {
      return absl::InternalError(absl::StrFormat("block %d has ref_count=%d, expected %d", block,
                                                 ref_count, expected_ref_counts[block]));
    }
    if (const int free_list_count = free_list_counts[block - first_block_];
        free_list_count != (ref_count == 0)) {
      return absl::InternalError(
          absl::StrFormat("block %d has ref_count=%d and occurs %d times in the free lists", block,
                          ref_count, free_list_count));
    }
    if (ref_count > 0) ++num_referenced_blocks;
  }
  if (num_referenced_blocks != num_referenced_blocks_ ||
      cached_blocks.size() != num_cached_blocks_) {
    return absl::InternalError(absl::StrFormat(
        "the pool has num_referenced_blocks=%d and num_cached_blocks=%d, expected %d and %d",
        num_referenced_blocks_, num_cached_blocks_, num_referenced_blocks, cached_blocks.size()));
  }
  if (entries_.size() > capacity_) {
    return absl::InternalError(absl::StrFormat("the pool has allocated %d blocks, but capacity=%d",
                                               entries_.size(), capacity_));
  }
  return CheckTenants();
}

}  // namespace caravan
