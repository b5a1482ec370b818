#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "kvcache/events/kv_event.h"
#include "server/kv_events/vllm_event.h"

namespace caravan {

// Translates the cache's events to vLLM's, keyed by what a router can read from a request:
//  - A router does not know a request's tenant, so the copies that several tenants have of a block
//    are one block. It is stored with the first copy in a level, and removed with the last.
//  - Blocks that have a cache_salt are omitted, unless the format includes salts.
//  - Blocks with length-dependent RoPE frequencies are omitted, since their tokens do not identify
//    them.
// It keeps the tokens of every published block, because a move between levels repeats them.
class EventTranslator {
 public:
  explicit EventTranslator(const VllmEventFormat& format) : format_(format) {}

  // The events must be consecutive events of one cache, or start with a snapshot.
  std::vector<VllmEvent> TranslateEvents(std::span<const KvEvent> events);

  // Returns AllBlocksCleared, and then BlockStored for every block, parents first.
  std::vector<VllmEvent> BuildCheckpoint() const;

 private:
  struct Block {
    VllmBlockHash hash;
    std::optional<VllmBlockHash> parent_hash;
    std::vector<TokenId> tokens;
    std::shared_ptr<const AdapterIdentity> adapter;
    std::string cache_salt;
    int64_t insertion_index;  // Lower than that of any child.
    std::array<int, kMediumByLevel.size()> num_copies_by_level = {};
  };

  // One block of the cache.
  struct Copy {
    Block* block;
    int level;
  };

  void TranslateStored(const KvEvent::Stored& stored, std::vector<VllmEvent>& output);
  void TranslateRemoved(const KvEvent::Removed& removed, std::vector<VllmEvent>& output);
  void TranslateUpdated(const KvEvent::Updated& updated, std::vector<VllmEvent>& output);
  void RemoveCopy(const Copy& copy, std::vector<VllmEvent>& output);
  static void AddCopy(const Copy& copy, std::vector<VllmEvent>& output);
  static void AppendBlockStored(const Block& block, int level, std::vector<VllmEvent>& output);

  const VllmEventFormat format_;
  absl::node_hash_map<VllmBlockHash, Block> blocks_;
  absl::flat_hash_map<BlockHash, Copy> copies_;  // Lacks the omitted blocks.
  int64_t next_insertion_index_ = 0;
};

}  // namespace caravan
