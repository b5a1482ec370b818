#pragma once

// vLLM's KV events and their MessagePack encoding. docs/kv-events.md describes the format.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "base/adapter_identity.h"
#include "base/ids.h"

namespace caravan {

// The `medium` of each cache level. vLLM calls the device's level GPU on any hardware.
inline constexpr std::array kMediumByLevel = {"GPU", "CPU", "DISK"};

struct VllmEventFormat {
  // vllm-router requires vLLM's `sha256_cbor` hashes, and Dynamo requires integers.
  bool use_sha256_cbor = false;
  bool include_salts = false;
  std::optional<std::array<uint8_t, 16>> publisher_id;
};

// A `sha256_cbor` hash, or a BlockHash followed by zeros.
using VllmBlockHash = std::array<uint8_t, 32>;

// Only a root block has a `salt`, which includes its adapter but not its tenant. Without a salt,
// `sha256_cbor` yields the hash that vLLM and vllm-router compute with their default seed.
VllmBlockHash ComputeVllmBlockHash(const std::optional<VllmBlockHash>& parent_hash,
                                   absl::string_view salt, std::span<const TokenId> tokens,
                                   const VllmEventFormat& format);

struct VllmEvent {
  enum class Type { kBlockStored, kBlockRemoved, kAllBlocksCleared };

  Type type;
  int level = 0;
  std::vector<VllmBlockHash> hashes;

  // The remaining fields apply to kBlockStored, whose blocks form a chain.
  std::optional<VllmBlockHash> parent_hash;
  std::vector<TokenId> tokens;
  std::shared_ptr<const AdapterIdentity> adapter;
  std::string cache_salt;
};

// Returns [time, events, 0], with the publisher's id as a fourth element if there is one.
std::string EncodeVllmBatch(absl::Time time, std::span<const VllmEvent> events,
                            const VllmEventFormat& format);

}  // namespace caravan
