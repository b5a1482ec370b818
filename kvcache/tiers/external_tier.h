#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/strings/string_view.h"
#include "kvcache/events/kv_event.h"
#include "kvcache/tiers/block_load.h"
#include "kvcache/tiers/external_tier_stats.h"

namespace caravan {

// A source of blocks that is too slow or unreliable to copy from within a step: the disk, or one
// peer. Thread-safe. Only EvictBlocks may wait for I/O.
class ExternalTier {
 public:
  enum class Kind { kDisk, kPeer };

  virtual ~ExternalTier() = default;

  virtual Kind kind() const = 0;

  // Returns how many leading blocks of a sequence the tier is expected to have. `kv_peer` is the
  // peer that the sequence's request names, if any.
  virtual int MatchPrefix(std::span<const BlockDigest> digests, absl::string_view kv_peer) = 0;
  virtual void StartLoad(std::shared_ptr<BlockLoad> load) = 0;

  // The remaining methods apply to a tier that stores this server's blocks.

  // The blocks have become readable in the BlockDirectory.
  virtual void StoreBlocks(std::span<const BlockDigest> /*digests*/) {}
  // Deletes the blocks of `tenant`, or of all tenants, and returns their count.
  virtual int EvictBlocks(std::optional<absl::string_view> /*tenant*/) { return 0; }
  // Describes the tier as a cache of one level. See LevelMerger.
  virtual std::vector<KvEvent> TakeEvents() { return {}; }
  virtual StorageStats GetStorageStats() const { return {}; }
};

}  // namespace caravan
