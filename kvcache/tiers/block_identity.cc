#include "kvcache/tiers/block_identity.h"

#include <xxhash.h>

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/bytes.h"

namespace caravan {

BlockDigest ComputeBlockDigest(const BlockDigest& parent_digest, absl::string_view salt,
                               std::span<const TokenId> tokens) {
  return ComputeSha256(absl::StrCat(ViewObjectBytes(parent_digest),
                                    ViewObjectBytes(static_cast<uint32_t>(salt.size())), salt,
                                    ViewArrayBytes(tokens)));
}

std::vector<BlockDigest> ComputePrefixDigests(absl::string_view salt,
                                              std::span<const TokenId> tokens,
                                              int tokens_per_block) {
  std::vector<BlockDigest> digests;
  for (; tokens.size() >= tokens_per_block; tokens = tokens.subspan(tokens_per_block)) {
    digests.push_back(ComputeBlockDigest(digests.empty() ? kNoParentDigest : digests.back(),
                                         std::exchange(salt, ""), tokens.first(tokens_per_block)));
  }
  return digests;
}

uint64_t ComputeBlockChecksum(const BlockDigest& digest, absl::string_view bytes) {
  uint64_t seed = 0;
  std::memcpy(&seed, digest.data(), sizeof(seed));
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace caravan
