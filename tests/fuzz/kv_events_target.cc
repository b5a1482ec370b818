// The parsers of ZeroMQ endpoints and of salts, and the translation of KV events to vLLM's.

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/access/address.h"
#include "server/kv_events/event_translator.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

using SubscriberIndex = std::set<std::pair<VllmBlockHash, int>>;

void ApplyVllmEvents(const std::vector<VllmEvent>& events, SubscriberIndex& index) {
  for (const VllmEvent& event : events) {
    if (event.type == VllmEvent::Type::kAllBlocksCleared) index.clear();
    CheckOrAbort(event.cache_salt.find_first_of("\xFD\xFE\xFF") == std::string::npos);
    for (const VllmBlockHash& hash : event.hashes) {
      CheckOrAbort(event.type == VllmEvent::Type::kBlockStored
                       ? index.emplace(hash, event.level).second
                       : index.erase({hash, event.level}) == 1);
    }
  }
  CheckOrAbort(!EncodeVllmBatch(absl::UnixEpoch(), events, {}).empty());
}

// Each byte of `input` stores, moves or removes a root block, whose salt is the next few bytes.
void FuzzKvEvents(absl::string_view input) {
  if (const absl::StatusOr<std::string> address = ConvertZmqEndpoint(input); address.ok()) {
    ParseHostPort(*address).IgnoreError();
  }
  EventTranslator translator(
      {.use_sha256_cbor = input.size() % 4 < 2, .include_salts = input.size() % 2 == 0});
  SubscriberIndex index;
  std::vector<StoredBlock> blocks;
  for (size_t offset = 0; offset < input.size(); ++offset) {
    const int operation = static_cast<uint8_t>(input[offset]);
    const std::string salt(input.substr(offset + 1, operation / 32));
    const std::vector<TokenId> tokens = {operation / 2 % 4};
    const BlockHash hash = HashBlock(0, salt, tokens);
    const auto block = std::ranges::find(blocks, hash, &StoredBlock::hash);
    KvEvent event;
    if (block == blocks.end()) {
      blocks.emplace_back(hash, tokens, operation % 2);
      event.change = KvEvent::Stored{.blocks = {blocks.back()}, .salt = salt};
    } else if (operation % 2 != block->level) {
      event.change = KvEvent::Updated{.hash = hash, .level = {{block->level, operation % 2}}};
      block->level = operation % 2;
    } else {
      event.change = KvEvent::Removed{{hash}};
      blocks.erase(block);
    }
    ApplyVllmEvents(translator.TranslateEvents({&event, 1}), index);
  }
  SubscriberIndex checkpoint_index;
  ApplyVllmEvents(translator.BuildCheckpoint(), checkpoint_index);
  CheckOrAbort(checkpoint_index == index);
}

std::vector<std::string> MakeKvEventsSeeds() {
  return {"tcp://*:5557", "tcp://[::1]:*", "ipc:///run/events",
          "`a\xFF"
          "s`b\xFF"
          "saa\xFF"
          "s`\xFD"
          "n\xFD`\xFE"
          "12"};
}

}  // namespace

FuzzTarget MakeKvEventsTarget() { return {FuzzKvEvents, MakeKvEventsSeeds}; }

}  // namespace caravan
