#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/adapter_identity.h"
#include "base/ids.h"
#include "base/sha256.h"

namespace caravan {

// Names a full block outside the process. Unlike a BlockHash it is never truncated, because a
// digest alone selects the bytes that are loaded.
using BlockDigest = Sha256Digest;
inline constexpr BlockDigest kNoParentDigest = {};

// Covers all that determines a block's bytes besides its digest. Two processes can exchange blocks
// only if their fingerprints are equal.
using KvFingerprint = Sha256Digest;

// A full block's contents, independent of its tier.
struct BlockIdentity {
  bool is_root() const { return parent_digest == kNoParentDigest; }

  BlockDigest digest;
  BlockDigest parent_digest;
  std::string salt;  // Empty unless the block is a root.
  std::vector<TokenId> tokens;
  std::string tenant;
  std::shared_ptr<const AdapterIdentity> adapter;  // Null for the base model.
  int priority = 0;                                // At its registration.
};

// A full block was registered as, or moved to, `block`. If that is kNoBlock, it was unregistered.
struct BlockChange {
  std::shared_ptr<const BlockIdentity> identity;
  BlockId block;
};

// SHA-256 over `parent_digest`, the length of `salt` (4 little-endian bytes), `salt` and `tokens`.
BlockDigest ComputeBlockDigest(const BlockDigest& parent_digest, absl::string_view salt,
                               std::span<const TokenId> tokens);

// Returns the digest of each full block of `tokens`.
std::vector<BlockDigest> ComputePrefixDigests(absl::string_view salt,
                                              std::span<const TokenId> tokens,
                                              int tokens_per_block);

// XXH3-64 of `bytes`. Its seed is the first 8 bytes of `digest`, so the bytes of another block do
// not match.
uint64_t ComputeBlockChecksum(const BlockDigest& digest, absl::string_view bytes);

}  // namespace caravan
