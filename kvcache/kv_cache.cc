#include "kvcache/kv_cache.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace caravan {

KvCache::KvCache(const KvCacheOptions& options, bool logs_changes)
    : options_(options),
      store_(options.num_device_blocks, options.num_host_blocks, options.tokens_per_block,
             logs_changes) {}

KvCacheStats KvCache::GetStats() const {
  const auto get_tier_stats = [&](int level) -> TierStats {
    const BlockPool& pool = store_.pool(level);
    return {pool.capacity(), pool.num_free_blocks(), pool.num_cached_blocks()};
  };
  KvCacheStats stats = counters_;
  stats.tokens_per_block = options_.tokens_per_block;
  stats.device = get_tier_stats(kDeviceLevel);
  stats.host = get_tier_stats(kHostLevel);
  stats.num_offloaded_blocks = store_.num_offloaded_blocks();
  return stats;
}

void KvCache::BeginStep(absl::Time now) {
  step_start_time_ = now;
  store_.BeginStep(now);
}

void KvCache::RecordLookup(int num_prompt_tokens, int num_matched_tokens) {
  counters_.num_queried_tokens += num_prompt_tokens;
  counters_.num_hit_tokens += num_matched_tokens;
  const int num_matched_blocks = CountRequiredBlocks(num_matched_tokens);
  counters_.num_reused_blocks += num_matched_blocks;
  counters_.num_missed_blocks += CountRequiredBlocks(num_prompt_tokens) - num_matched_blocks;
}

int KvCache::EvictCachedBlocks(std::optional<absl::string_view> tenant) {
  const auto count_cached_blocks = [&] {
    return store_.pool(kDeviceLevel).num_cached_blocks() +
           store_.pool(kHostLevel).num_cached_blocks();
  };
  const int num_initial_blocks = count_cached_blocks();
  store_.EvictCachedBlocks(tenant);
  return num_initial_blocks - count_cached_blocks();
}

PrefixMatch KvCache::MatchPrefix(const Prefix& prefix) const {
  PrefixMatch match;
  while (const std::optional<BlockKey> key = GetNextKey(match.table, prefix)) {
    const auto [block, num_tokens] = store_.tree().FindLongestMatch(*key);
    if (num_tokens < options_.tokens_per_block) {
      if (block == kNoBlock || store_.IsPendingWrite(block)) break;
      match.partial_block = block;
      match.num_tokens += num_tokens;
      break;
    }
    match.table.blocks.push_back(block);
    ++match.table.num_registered_blocks;
    match.num_tokens += num_tokens;
  }
  TrimToWindow(match);
  return match;
}

// The shorter prefix is matched again, because its sliding window may start earlier.
PrefixMatch KvCache::MatchFullBlocks(Prefix prefix) const {
  prefix.tokens =
      prefix.tokens.first(MatchPrefix(prefix).table.blocks.size() * options_.tokens_per_block);
  return MatchPrefix(prefix);
}

PrefixMatch KvCache::MatchBlockTable(const BlockTable& source, int num_tokens) const {
  if (source.num_released_blocks > CountBlocksOutsideWindow(num_tokens)) return {};
  const int num_full_blocks = num_tokens / options_.tokens_per_block;
  const bool has_partial_block = num_full_blocks < CountRequiredBlocks(num_tokens);
  PrefixMatch match = {
      .num_tokens = num_tokens,
      .table = {.blocks = {source.blocks.begin(), source.blocks.begin() + num_full_blocks},
                .num_registered_blocks = std::min(num_full_blocks, source.num_registered_blocks)},
      .partial_block = has_partial_block ? source.blocks[num_full_blocks] : kNoBlock};
  TrimToWindow(match);
  return match;
}

int KvCache::CountReferencedBlocks(const PrefixMatch& match) const {
  return static_cast<int>(std::ranges::count_if(match.table.blocks, [&](BlockId block) {
    return block != kNoBlock && store_.GetRefCount(block) > 0;
  }));
}

BlockTable KvCache::AcquirePrefixBlocks(PrefixMatch match, const Prefix& known_prefix,
                                        absl::string_view tenant) {
  // All references are added before any allocation, which could otherwise evict a matched block.
  BlockTable table = std::move(match.table);
  table.tenant = tenant;
  for (int i = table.num_released_blocks; i < table.blocks.size(); ++i) {
    store_.AddRef(table.blocks[i]);
  }

  if (match.partial_block != kNoBlock) {
    // A source on the device is not referenced, because it may be the only free block. If the
    // allocation evicts it, its contents are still intact when the copy runs.
    const bool is_on_host = store_.GetLevel(match.partial_block) == kHostLevel;
    if (is_on_host) store_.AddRef(match.partial_block);
    const BlockId destination =
        table.blocks.emplace_back(store_.AllocateBlock(kDeviceLevel, tenant));
    if (destination != match.partial_block) store_.EnqueueCopy(match.partial_block, destination);
    if (is_on_host) store_.ReleaseRef(match.partial_block);
  }

  for (int i = table.num_released_blocks; i < table.blocks.size(); ++i) {
    if (const BlockId block = table.blocks[i]; store_.GetLevel(block) == kHostLevel) {
      table.blocks[i] = store_.AllocateBlock(kDeviceLevel, tenant);
      store_.EnqueueCopy(block, table.blocks[i]);
      if (store_.tree().Contains(block)) store_.MoveRegistration(block, table.blocks[i]);
      store_.ReleaseRef(block);
      ++counters_.num_onboarded_blocks;
    }
    ApplyRetention(table, i, known_prefix, RetentionPhase::kAcquire);
  }
  return table;
}

bool KvCache::AllocateBlocks(BlockTable& table, int num_tokens) {
  const int num_new_blocks =
      CountRequiredBlocks(num_tokens) - static_cast<int>(table.blocks.size());
  if (num_new_blocks > num_free_blocks()) return false;
  for (int i = 0; i < num_new_blocks; ++i) {
    table.blocks.push_back(store_.AllocateBlock(kDeviceLevel, table.tenant));
    ++counters_.num_new_blocks;
  }
  return true;
}

void KvCache::FreeUnusedBlocks(BlockTable& table, int num_tokens) {
  while (table.blocks.size() > CountRequiredBlocks(num_tokens)) {
    store_.ReleaseRef(table.blocks.back());
    table.blocks.pop_back();
    --counters_.num_new_blocks;
  }
}

void KvCache::CacheFullBlocks(BlockTable& table, const Prefix& computed_prefix) {
  while (HasUnregisteredFullBlock(table, computed_prefix)) {
    const std::optional<BlockKey> key = GetNextKey(table, computed_prefix);
    if (!key || RegisterNextBlock(table, *key, computed_prefix) != kNoBlock) return;
    ++table.num_registered_blocks;
  }
}

void KvCache::DeduplicateBlocks(BlockTable& table, const Prefix& computed_prefix) {
  while (HasUnregisteredFullBlock(table, computed_prefix)) {
    const std::optional<BlockKey> key = GetNextKey(table, computed_prefix);
    if (!key) return;
    const BlockId existing_block = RegisterNextBlock(table, *key, computed_prefix);
    if (existing_block != kNoBlock) {
      store_.AddRef(existing_block);
      store_.ReleaseRef(std::exchange(table.blocks[table.num_registered_blocks], existing_block));
    }
    ++table.num_registered_blocks;
  }
}

// Returns kNoBlock after registering the block. If a block with these contents is already
// registered and remains so, returns that block instead.
BlockId KvCache::RegisterNextBlock(const BlockTable& table, const BlockKey& key,
                                   const Prefix& prefix) {
  const BlockId block = table.blocks[table.num_registered_blocks];
  const auto [matched_block, num_matched_tokens] = store_.tree().FindLongestMatch(key);
  if (num_matched_tokens == options_.tokens_per_block &&
      store_.GetLevel(matched_block) == kHostLevel) {
    store_.AddRef(matched_block);
    store_.MoveRegistration(matched_block, block);
    store_.ReleaseRef(matched_block);
    store_.MarkPendingWrite(block);
    return kNoBlock;
  }
  if (num_matched_tokens == key.tokens.size()) return matched_block;

  // A partial block that is a prefix of `key` is redundant.
  if (matched_block != kNoBlock &&
      num_matched_tokens == store_.tree().GetKey(matched_block).tokens.size()) {
    store_.UnregisterSubtree(matched_block);
  }
  const RetentionRange* const range = FindRetentionRange(table.num_registered_blocks, prefix);
  store_.RegisterBlock(block, key, range == nullptr ? kDefaultBlockPriority : range->priority,
                       prefix.adapter == nullptr ? nullptr : *prefix.adapter);
  return kNoBlock;
}

void KvCache::ReleaseBlocksOutsideWindow(BlockTable& table, const Prefix& computed_prefix) {
  const int num_blocks = CountBlocksOutsideWindow(std::ssize(computed_prefix.tokens));
  for (; table.num_released_blocks < num_blocks; ++table.num_released_blocks) {
    ReleaseBlock(table, table.num_released_blocks, computed_prefix);
  }
}

void KvCache::ReleaseBlocks(BlockTable& table, const Prefix& computed_prefix) {
  DeduplicateBlocks(table, computed_prefix);
  ReleaseBlocksOutsideWindow(table, computed_prefix);
  if (const std::optional<BlockKey> key = GetNextKey(table, computed_prefix)) {
    RegisterNextBlock(table, *key, computed_prefix);
  }
  // In reverse order, so that children precede their parents in the LRU queues.
  for (int i = std::ssize(table.blocks) - 1; i >= table.num_released_blocks; --i) {
    ReleaseBlock(table, i, computed_prefix);
  }
  table = {.tenant = table.tenant};
}

void KvCache::ReleaseBlock(BlockTable& table, int block_index, const Prefix& prefix) {
  ApplyRetention(table, block_index, prefix, RetentionPhase::kRelease);
  store_.ReleaseRef(std::exchange(table.blocks[block_index], kNoBlock));
}

bool KvCache::HasUnregisteredFullBlock(const BlockTable& table, const Prefix& prefix) const {
  return (table.num_registered_blocks + 1) * options_.tokens_per_block <= prefix.tokens.size();
}

std::optional<BlockKey> KvCache::GetNextKey(const BlockTable& table, const Prefix& prefix) const {
  const size_t start_position =
      static_cast<size_t>(table.num_registered_blocks) * options_.tokens_per_block;
  if (!options_.enable_block_reuse || start_position >= prefix.tokens.size()) return std::nullopt;
  const auto tokens = prefix.tokens.subspan(
      start_position,
      std::min<size_t>(options_.tokens_per_block, prefix.tokens.size() - start_position));
  if (table.num_registered_blocks == 0) return BlockKey{kNoBlock, prefix.salt, tokens};
  const BlockId parent = table.blocks[table.num_registered_blocks - 1];
  if (parent == kNoBlock || !store_.tree().Contains(parent)) return std::nullopt;
  return BlockKey{parent, "", tokens};
}

int KvCache::CountBlocksOutsideWindow(int num_computed_tokens) const {
  if (!options_.sliding_window) return 0;
  return std::max(0, num_computed_tokens - options_.CountRetainedTokens()) /
         options_.tokens_per_block;
}

void KvCache::TrimToWindow(PrefixMatch& match) const {
  match.table.num_released_blocks = CountBlocksOutsideWindow(match.num_tokens);
  std::fill_n(match.table.blocks.begin(), match.table.num_released_blocks, kNoBlock);
}

const RetentionRange* KvCache::FindRetentionRange(int block_index, const Prefix& prefix) const {
  const int position = block_index * options_.tokens_per_block;
  const auto range = std::ranges::find_if(prefix.retention, [&](const RetentionRange& candidate) {
    return position >= candidate.start && position < candidate.end;
  });
  return range == prefix.retention.end() ? nullptr : &*range;
}

// A block that no range of prefix.retention covers keeps its priority.
void KvCache::ApplyRetention(const BlockTable& table, int block_index, const Prefix& prefix,
                             RetentionPhase phase) {
  const RetentionRange* const range = FindRetentionRange(block_index, prefix);
  if (range == nullptr || !store_.tree().Contains(table.blocks[block_index])) return;
  const absl::Time expiry_time = phase == RetentionPhase::kRelease
                                     ? step_start_time_ + range->duration
                                     : absl::InfiniteFuture();
  store_.SetPriority(table.blocks[block_index], range->priority, expiry_time);
}

absl::Status KvCache::CheckTableEntry(const BlockTable& table, int block_index) const {
  const BlockId block = table.blocks[block_index];
  if (store_.GetLevel(block) != kDeviceLevel) {
    return absl::InternalError(
        absl::StrFormat("block %d at table index %d is on the host", block, block_index));
  }
  if (store_.GetTenant(block) != table.tenant) {
    return absl::InternalError(
        absl::StrFormat("block %d has tenant \"%s\", but its table has tenant \"%s\"", block,
                        store_.GetTenant(block), table.tenant));
  }
  const bool is_registered = store_.tree().Contains(block);
  const bool should_be_registered = block_index < table.num_registered_blocks;
  // Under a sliding window, evicting an ancestor also unregisters referenced blocks.
  if (is_registered != should_be_registered && (is_registered || !options_.sliding_window)) {
    return absl::InternalError(absl::StrFormat(
        "block %d at table index %d is %s, but num_registered_blocks=%d", block, block_index,
        is_registered ? "registered" : "not registered", table.num_registered_blocks));
  }
  if (!is_registered || block_index == table.num_released_blocks) return absl::OkStatus();
  if (const BlockId parent = store_.tree().GetKey(block).parent;
      parent != table.blocks[block_index - 1]) {
    return absl::InternalError(
        absl::StrFormat("block %d has parent %d, but follows block %d in its table", block, parent,
                        table.blocks[block_index - 1]));
  }
  return absl::OkStatus();
}

absl::Status KvCache::CheckInvariants(std::span<const BlockTable* const> tables) const {
  std::vector<int> ref_counts(options_.num_device_blocks + options_.num_host_blocks);
  for (const BlockTable* table : tables) {
    for (int i = table->num_released_blocks; i < table->blocks.size(); ++i) {
      ++ref_counts[table->blocks[i]];
      RETURN_IF_ERROR(CheckTableEntry(*table, i));
    }
  }
  return store_.CheckInvariants(ref_counts);
}

}  // namespace caravan
