#include "kvcache/events/kv_event.h"

#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/bytes.h"
#include "base/sha256.h"

namespace caravan {
namespace {

constexpr int kMaxEventBlocks = 256;

// Returns the last event's change if it is a `Change` of the same tenant with fewer than
// kMaxEventBlocks, and otherwise null.
template <typename Change>
Change* GetExtendableChange(TenantHash tenant_hash, std::vector<KvEvent>& events) {
  if (events.empty() || events.back().tenant_hash != tenant_hash) return nullptr;
  if (events.back().CountBlocks() == kMaxEventBlocks) return nullptr;
  return std::get_if<Change>(&events.back().change);
}

template <typename Change>
Change& AppendChange(TenantHash tenant_hash, std::vector<KvEvent>& events) {
  KvEvent& event = events.emplace_back();
  event.tenant_hash = tenant_hash;
  return event.change.emplace<Change>();
}

}  // namespace

BlockHash HashBlock(BlockHash parent_hash, absl::string_view salt,
                    std::span<const TokenId> tokens) {
  const uint32_t num_salt_bytes = salt.size();
  const uint32_t num_tokens = tokens.size();
  const Sha256Digest digest =
      ComputeSha256(absl::StrCat(ViewObjectBytes(parent_hash), ViewObjectBytes(num_salt_bytes),
                                 salt, ViewObjectBytes(num_tokens), ViewArrayBytes(tokens)));
  BlockHash hash = 0;
  std::memcpy(&hash, digest.data(), sizeof(hash));
  return hash;
}

int KvEvent::CountBlocks() const {
  if (const auto* stored = std::get_if<Stored>(&change)) return std::ssize(stored->blocks);
  if (const auto* removed = std::get_if<Removed>(&change)) return std::ssize(removed->hashes);
  return 1;
}

void AppendStoredEvent(std::optional<BlockHash> parent_hash, StoredBlock block,
                       TenantHash tenant_hash, std::vector<KvEvent>& events,
                       const std::shared_ptr<const AdapterIdentity>& adapter,
                       absl::string_view salt) {
  auto* stored = GetExtendableChange<KvEvent::Stored>(tenant_hash, events);
  if (stored == nullptr || stored->blocks.back().hash != parent_hash) {
    stored = &AppendChange<KvEvent::Stored>(tenant_hash, events);
    stored->parent_hash = parent_hash;
    stored->adapter = adapter;
    stored->salt = std::string(salt);
  }
  stored->blocks.push_back(std::move(block));
}

void AppendRemovedEvent(BlockHash hash, TenantHash tenant_hash, std::vector<KvEvent>& events) {
  auto* removed = GetExtendableChange<KvEvent::Removed>(tenant_hash, events);
  if (removed == nullptr) removed = &AppendChange<KvEvent::Removed>(tenant_hash, events);
  removed->hashes.push_back(hash);
}

}  // namespace caravan
