#pragma once

// Changes to the set of full cached blocks. A parent is stored before its children, and removed
// after them.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/adapter_identity.h"
#include "base/ids.h"

namespace caravan {

inline constexpr int kDeviceLevel = 0;
inline constexpr int kHostLevel = 1;
inline constexpr int kDiskLevel = 2;  // Only in the events of a LevelMerger.

using BlockHash = uint64_t;

// The first 8 bytes, read as little-endian, of SHA-256 over these little-endian fields:
// `parent_hash` (8 bytes, 0 for a root block); the length (4) and bytes of `salt`, which only a
// root block has; the number of tokens (4) and `tokens` (4 each).
BlockHash HashBlock(BlockHash parent_hash, absl::string_view salt, std::span<const TokenId> tokens);

// Identifies a tenant without storing its name for each block. It is never sent to a subscriber.
using TenantHash = uint64_t;
inline TenantHash HashTenant(absl::string_view tenant) { return HashBlock(0, tenant, {}); }

struct StoredBlock {
  BlockHash hash;
  std::vector<TokenId> tokens;
  int level;
  int priority;

  bool operator==(const StoredBlock&) const = default;
};

struct KvEvent {
  struct Created {
    std::vector<int> num_blocks_per_level;
    int tokens_per_block;
  };

  // A chain: each block is the parent of the next.
  struct Stored {
    std::optional<BlockHash> parent_hash;
    std::vector<StoredBlock> blocks;
    std::shared_ptr<const AdapterIdentity> adapter;  // Null for the base model.
    std::string salt;  // Empty unless the first block is a root. It contains the tenant's id.
  };

  struct Removed {
    std::vector<BlockHash> hashes;
  };

  struct Updated {
    struct Change {
      int old_value;
      int new_value;
    };
    BlockHash hash;
    std::optional<Change> level;
    std::optional<Change> priority;
  };

  struct Cleared {};

  // Returns the number of blocks that a Stored or Removed event lists, and 1 for the other kinds.
  int CountBlocks() const;

  int64_t id = 0;
  std::variant<Created, Stored, Removed, Updated, Cleared> change;
  std::optional<TenantHash> tenant_hash;  // Of the blocks' tenant. Unset for Created and Cleared.
};

// Each extends the last of `events` if possible, up to a block count that bounds the message size.
void AppendStoredEvent(std::optional<BlockHash> parent_hash, StoredBlock block,
                       TenantHash tenant_hash, std::vector<KvEvent>& events,
                       const std::shared_ptr<const AdapterIdentity>& adapter = nullptr,
                       absl::string_view salt = "");
void AppendRemovedEvent(BlockHash hash, TenantHash tenant_hash, std::vector<KvEvent>& events);

}  // namespace caravan
