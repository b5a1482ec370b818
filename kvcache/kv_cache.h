#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "base/ids.h"
#include "base/numbers.h"
#include "kvcache/block_store.h"

namespace caravan {

struct KvCacheOptions {
  int num_device_blocks = 0;
  int tokens_per_block = 32;
  bool enable_block_reuse = true;
  int num_host_blocks = 0;
  std::optional<int> sliding_window;  // The attention window in tokens, including the query token.

  // Returns how many computed tokens a sequence retains under sliding_window. They include the last
  // full block, which is the parent of the next block to be registered.
  int CountRetainedTokens() const { return std::max(*sliding_window - 1, tokens_per_block); }

  // Returns the peak block count of a sequence if it computes `num_step_tokens` per step.
  int GetMaxBlocksPerSequence(int num_step_tokens) const {
    if (!sliding_window) return std::numeric_limits<int>::max();
    return CeilDiv(CountRetainedTokens() + num_step_tokens - 1, tokens_per_block) + 1;
  }
};

// Gives `priority` to the blocks whose first token is in [start, end), until they have been free
// for `duration`.
struct RetentionRange {
  int start;
  int end;
  int priority = kDefaultBlockPriority;
  absl::Duration duration = absl::InfiniteDuration();
};

// The leading tokens of a sequence. `salt` and `tokens` are its cache key, and two tenants must not
// use the same salt.
struct Prefix {
  absl::string_view salt;
  std::span<const TokenId> tokens;
  std::span<const RetentionRange> retention;
  // Only labels the events, so `salt` must distinguish the adapter too. Null for the base model.
  const std::shared_ptr<const AdapterIdentity>* adapter = nullptr;
};

// The blocks of one sequence, in order.
struct BlockTable {
  int num_referenced_blocks() const {
    return static_cast<int>(blocks.size()) - num_released_blocks;
  }

  std::vector<BlockId> blocks;
  int num_released_blocks = 0;    // Leading blocks outside the sliding window; each is kNoBlock.
  int num_registered_blocks = 0;  // Leading blocks that have been inserted into the prefix tree.
  absl::string_view tenant;       // The owner of the blocks. Must outlive the table.
};

// Computed tokens that a sequence can reuse. It references no block, so any change to the cache
// invalidates it.
struct PrefixMatch {
  int num_tokens = 0;
  BlockTable table;                  // The fully matched blocks, which may be on the host.
  BlockId partial_block = kNoBlock;  // Starts with the remaining matched tokens.
};

struct TierStats {
  int num_blocks = 0;
  int num_free_blocks = 0;    // Referenced by no sequence.
  int num_cached_blocks = 0;  // Free blocks with reusable contents.
};

struct KvCacheStats {
  int num_used_blocks() const { return device.num_blocks - device.num_free_blocks; }
  double GetHitRate() const {
    return num_queried_tokens == 0 ? 0 : static_cast<double>(num_hit_tokens) / num_queried_tokens;
  }

  int tokens_per_block = 0;
  TierStats device;
  TierStats host;

  // Counters that RecordLookup updates. A partially matched block counts as reused.
  int64_t num_queried_tokens = 0;
  int64_t num_hit_tokens = 0;
  int64_t num_reused_blocks = 0;
  int64_t num_missed_blocks = 0;

  // Other counters.
  int64_t num_new_blocks = 0;  // Allocated empty.
  int64_t num_offloaded_blocks = 0;
  int64_t num_onboarded_blocks = 0;
};

// Allocates blocks to sequences and shares their common prefixes. It manages only block ids and
// tokens: the back end stores the keys and values, and executes the copies. Not thread-safe.
class KvCache {
 public:
  // TakeChanges requires `logs_changes`.
  explicit KvCache(const KvCacheOptions& options, bool logs_changes = false);

  // On the device. Includes unreferenced cached blocks.
  int num_free_blocks() const { return store_.pool(kDeviceLevel).num_free_blocks(); }
  int CountReferencedBlocks(absl::string_view tenant) const {
    return store_.pool(kDeviceLevel).CountReferencedBlocks(tenant);
  }
  KvCacheStats GetStats() const;

  // Counts a request's first lookup in the stats.
  void RecordLookup(int num_prompt_tokens, int num_matched_tokens);

  int CountRequiredBlocks(int num_tokens) const {
    return CeilDiv(num_tokens, options_.tokens_per_block);
  }
  int GetSlot(const BlockTable& table, int position) const {
    const int block_size = options_.tokens_per_block;
    return table.blocks[position / block_size] * block_size + position % block_size;
  }

  // Call before building each batch, and when next_expiry_time() is reached.
  void BeginStep(absl::Time now);
  absl::Time next_expiry_time() const { return store_.next_expiry_time(); }

  // Returns the longest cached prefix of `prefix`.
  PrefixMatch MatchPrefix(const Prefix& prefix) const;
  // Like MatchPrefix, but without a partial block.
  PrefixMatch MatchFullBlocks(Prefix prefix) const;

  // Returns the first `num_tokens` of `source`, which earlier batches must have computed. The match
  // is empty if a required block has left the sliding window of `source`.
  PrefixMatch MatchBlockTable(const BlockTable& source, int num_tokens) const;

  // Counts the blocks of `match` that a sequence already references, so they need no free block.
  int CountReferencedBlocks(const PrefixMatch& match) const;

  // References the matched tokens on the device, for a sequence with the tokens `known_prefix`.
  // Enough blocks must be free.
  BlockTable AcquirePrefixBlocks(PrefixMatch match, const Prefix& known_prefix,
                                 absl::string_view tenant);

  // Extends `table` to `num_tokens` slots, evicting as needed. If too few blocks are free, changes
  // nothing and returns false.
  bool AllocateBlocks(BlockTable& table, int num_tokens);

  // Reverts AllocateBlocks: shrinks `table` to `num_tokens` slots. No batch in flight may use
  // the removed blocks.
  void FreeUnusedBlocks(BlockTable& table, int num_tokens);

  // Registers the full blocks of `computed_prefix`, which includes the batch being built. Stops at
  // a block that duplicates one on the device.
  void CacheFullBlocks(BlockTable& table, const Prefix& computed_prefix);

  // DeduplicateBlocks and ReleaseBlocksOutsideWindow release blocks, which may then be reallocated.
  // The batch being built must therefore not use `table` yet.

  // Like CacheFullBlocks, but replaces each duplicate block with the registered one.
  void DeduplicateBlocks(BlockTable& table, const Prefix& computed_prefix);
  void ReleaseBlocksOutsideWindow(BlockTable& table, const Prefix& computed_prefix);

  // Registers all of `computed_prefix`, including a partial last block, and empties `table`.
  void ReleaseBlocks(BlockTable& table, const Prefix& computed_prefix);

  // Evicts the unreferenced blocks of `tenant`, or of all tenants, and returns their count.
  int EvictCachedBlocks(std::optional<absl::string_view> tenant = std::nullopt);

  // Appends to `copies` the copies that the next batch must execute first.
  void TakeCopies(std::vector<BlockCopy>& copies) { store_.TakeCopies(copies); }
  std::vector<KvEvent> TakeEvents() { return store_.TakeEvents(); }
  std::vector<BlockChange> TakeChanges() { return store_.TakeChanges(); }

  // BuildSnapshot and CheckInvariants are linear in the pool size. `tables` must be all the
  // non-empty block tables.
  std::vector<KvEvent> BuildSnapshot() const { return store_.BuildSnapshot(); }
  absl::Status CheckInvariants(std::span<const BlockTable* const> tables) const;

 private:
  enum class RetentionPhase { kAcquire, kRelease };

  // Returns the key of the next block of `table` to register, or nullopt if `prefix` has no tokens
  // for it or its parent is no longer registered.
  std::optional<BlockKey> GetNextKey(const BlockTable& table, const Prefix& prefix) const;
  bool HasUnregisteredFullBlock(const BlockTable& table, const Prefix& prefix) const;
  BlockId RegisterNextBlock(const BlockTable& table, const BlockKey& key, const Prefix& prefix);
  int CountBlocksOutsideWindow(int num_computed_tokens) const;
  void TrimToWindow(PrefixMatch& match) const;
  const RetentionRange* FindRetentionRange(int block_index, const Prefix& prefix) const;
  void ApplyRetention(const BlockTable& table, int block_index, const Prefix& prefix,
                      RetentionPhase phase);
  void ReleaseBlock(BlockTable& table, int block_index, const Prefix& prefix);
  absl::Status CheckTableEntry(const BlockTable& table, int block_index) const;

  const KvCacheOptions options_;
  BlockStore store_;
  absl::Time step_start_time_;
  KvCacheStats counters_;
};

}  // namespace caravan
