#include "server/kv_events/vllm_event.h"

#include <openssl/sha.h>

#include <bit>
#include <utility>

#include "kvcache/events/kv_event.h"
#include "nlohmann/json.hpp"

namespace caravan {
namespace {

// Ordered, so that `type` precedes the fields whose meaning it determines.
using WireValue = nlohmann::ordered_json;
using HashWords = std::array<BlockHash, sizeof(VllmBlockHash) / sizeof(BlockHash)>;

BlockHash GetIntegerHash(const VllmBlockHash& hash) { return std::bit_cast<HashWords>(hash)[0]; }

WireValue MakeBinary(std::span<const uint8_t> bytes) {
  return WireValue::binary(std::vector(bytes.begin(), bytes.end()));
}

VllmBlockHash HashCbor(const WireValue& value) {
  const std::vector<uint8_t> bytes = WireValue::to_cbor(value);
  VllmBlockHash hash;
  SHA256(bytes.data(), bytes.size(), hash.data());
  return hash;
}

// One entry for each block: the adapter's name, and then the first block's salt.
WireValue BuildExtraKeys(const VllmEvent& event) {
  if (event.adapter == nullptr && event.cache_salt.empty()) return nullptr;
  WireValue block_keys;
  if (event.adapter != nullptr) block_keys.push_back(event.adapter->name);
  WireValue extra_keys(event.hashes.size(), block_keys);
  if (!event.cache_salt.empty()) extra_keys.front().push_back(event.cache_salt);
  return extra_keys;
}

// vllm-router rejects a batch that has an unknown field, or that lacks a group or its kind.
WireValue BuildWireEvent(const VllmEvent& event, const VllmEventFormat& format) {
  const auto encode_hash = [&](const VllmBlockHash& hash) {
    return format.use_sha256_cbor ? MakeBinary(hash) : WireValue(GetIntegerHash(hash));
  };
  WireValue value;
  if (event.type == VllmEvent::Type::kAllBlocksCleared) {
    value["type"] = "AllBlocksCleared";
    return value;
  }
  const bool is_stored = event.type == VllmEvent::Type::kBlockStored;
  value["type"] = is_stored ? "BlockStored" : "BlockRemoved";
  WireValue hashes;
  for (const VllmBlockHash& hash : event.hashes) hashes.push_back(encode_hash(hash));
  value["block_hashes"] = std::move(hashes);
  value["medium"] = kMediumByLevel[event.level];
  value["group_idx"] = 0;
  if (!is_stored) return value;
  value["kv_cache_spec_kind"] = "full_attention";
  value["parent_block_hash"] = event.parent_hash ? encode_hash(*event.parent_hash) : WireValue();
  value["block_size"] = event.tokens.size() / event.hashes.size();
  value["lora_id"] = event.adapter ? WireValue(event.adapter->id) : WireValue();
  value["lora_name"] = event.adapter ? WireValue(event.adapter->name) : WireValue();
  value["extra_keys"] = BuildExtraKeys(event);
  value["token_ids"] = event.tokens;
  return value;
}

}  // namespace

VllmBlockHash ComputeVllmBlockHash(const std::optional<VllmBlockHash>& parent_hash,
                                   absl::string_view salt, std::span<const TokenId> tokens,
                                   const VllmEventFormat& format) {
  if (!format.use_sha256_cbor) {
    const BlockHash hash = HashBlock(parent_hash ? GetIntegerHash(*parent_hash) : 0, salt, tokens);
    return std::bit_cast<VllmBlockHash>(HashWords{hash});
  }
  static const VllmBlockHash kSeedHash = HashCbor("vllm-none-hash");
  WireValue extra_keys;
  if (!salt.empty())
    extra_keys.push_back(MakeBinary(std::vector<uint8_t>(salt.begin(), salt.end())));
  return HashCbor(
      WireValue::array({MakeBinary(parent_hash.value_or(kSeedHash)),
                        std::vector(tokens.begin(), tokens.end()), std::move(extra_keys)}));
}

std::string EncodeVllmBatch(absl::Time time, std::span<const VllmEvent> events,
                            const VllmEventFormat& format) {
  WireValue wire_events = WireValue::array();
  for (const VllmEvent& event : events) wire_events.push_back(BuildWireEvent(event, format));
  constexpr int kDataParallelRank = 0;
  WireValue batch = WireValue::array(
      {absl::ToDoubleSeconds(time - absl::UnixEpoch()), std::move(wire_events), kDataParallelRank});
  if (format.publisher_id) batch.push_back(MakeBinary(*format.publisher_id));
  std::string bytes;
  WireValue::to_msgpack(batch, bytes);
  return bytes;
}

}  // namespace caravan
