#include "server/kv_events/event_translator.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "kvcache/salt.h"

namespace caravan {
namespace {

// An event is not extended beyond these sizes, which bound a batch of one event.
constexpr size_t kMaxStoredEventTokens = 1 << 13;
constexpr size_t kMaxRemovedEventBlocks = 1 << 9;

VllmEvent* GetLastEvent(VllmEvent::Type type, int level, std::vector<VllmEvent>& events) {
  if (events.empty() || events.back().type != type || events.back().level != level) return nullptr;
  return &events.back();
}

}  // namespace

std::vector<VllmEvent> EventTranslator::TranslateEvents(std::span<const KvEvent> events) {
  std::vector<VllmEvent> output;
  for (const KvEvent& event : events) {
    if (const auto* stored = std::get_if<KvEvent::Stored>(&event.change)) {
      TranslateStored(*stored, output);
    } else if (const auto* removed = std::get_if<KvEvent::Removed>(&event.change)) {
      TranslateRemoved(*removed, output);
    } else if (const auto* updated = std::get_if<KvEvent::Updated>(&event.change)) {
      TranslateUpdated(*updated, output);
    } else if (std::holds_alternative<KvEvent::Cleared>(event.change)) {
      copies_.clear();
      blocks_.clear();
      output = {{.type = VllmEvent::Type::kAllBlocksCleared}};
    }
  }
  return output;
}

void EventTranslator::TranslateStored(const KvEvent::Stored& stored,
                                      std::vector<VllmEvent>& output) {
  std::optional<VllmBlockHash> parent_hash;
  absl::string_view salt;
  std::string cache_salt;
  if (stored.parent_hash) {
    const auto parent = copies_.find(*stored.parent_hash);
    if (parent == copies_.end()) return;
    parent_hash = parent->second.block->hash;
  } else {
    const ParsedSalt parsed = ParseSalt(stored.salt);
    if (parsed.has_rope_length) return;
    if (!parsed.cache_salt.empty() && !format_.include_salts) return;
    salt = parsed.without_tenant;
    cache_salt = std::string(parsed.cache_salt);
  }
  for (const StoredBlock& stored_block : stored.blocks) {
    const VllmBlockHash hash =
        ComputeVllmBlockHash(parent_hash, std::exchange(salt, ""), stored_block.tokens, format_);
    Block block = {hash,
                   parent_hash,
                   stored_block.tokens,
                   stored.adapter,
                   std::exchange(cache_salt, ""),
                   next_insertion_index_++};
    const Copy copy = {&blocks_.try_emplace(hash, std::move(block)).first->second,
                       stored_block.level};
    copies_[stored_block.hash] = copy;
    AddCopy(copy, output);
    parent_hash = hash;
  }
}

void EventTranslator::TranslateRemoved(const KvEvent::Removed& removed,
                                       std::vector<VllmEvent>& output) {
  for (const BlockHash hash : removed.hashes) {
    if (const auto node = copies_.extract(hash)) RemoveCopy(node.mapped(), output);
  }
}

// The store precedes the removal, so a subscriber never lacks the block.
void EventTranslator::TranslateUpdated(const KvEvent::Updated& updated,
                                       std::vector<VllmEvent>& output) {
  const auto entry = copies_.find(updated.hash);
  if (entry == copies_.end() || !updated.level) return;
  const Copy old_copy = entry->second;
  entry->second.level = updated.level->new_value;
  AddCopy(entry->second, output);
  RemoveCopy(old_copy, output);
}

void EventTranslator::AddCopy(const Copy& copy, std::vector<VllmEvent>& output) {
  if (++copy.block->num_copies_by_level.at(copy.level) == 1) {
    AppendBlockStored(*copy.block, copy.level, output);
  }
}

void EventTranslator::RemoveCopy(const Copy& copy, std::vector<VllmEvent>& output) {
  auto& num_copies_by_level = copy.block->num_copies_by_level;
  if (--num_copies_by_level[copy.level] > 0) return;
  VllmEvent* event = GetLastEvent(VllmEvent::Type::kBlockRemoved, copy.level, output);
  if (event == nullptr || event->hashes.size() >= kMaxRemovedEventBlocks) {
    event = &output.emplace_back(VllmEvent::Type::kBlockRemoved, copy.level);
  }
  event->hashes.push_back(copy.block->hash);
  if (std::ranges::max(num_copies_by_level) == 0) blocks_.erase(event->hashes.back());
}

void EventTranslator::AppendBlockStored(const Block& block, int level,
                                        std::vector<VllmEvent>& output) {
  VllmEvent* event = GetLastEvent(VllmEvent::Type::kBlockStored, level, output);
  if (event == nullptr || event->hashes.back() != block.parent_hash ||
      event->tokens.size() >= kMaxStoredEventTokens) {
    event = &output.emplace_back(VllmEvent::Type::kBlockStored, level);
    event->parent_hash = block.parent_hash;
    event->adapter = block.adapter;
    event->cache_salt = block.cache_salt;
  }
  event->hashes.push_back(block.hash);
  event->tokens.append_range(block.tokens);
}

std::vector<VllmEvent> EventTranslator::BuildCheckpoint() const {
  std::vector<const Block*> blocks;
  blocks.reserve(blocks_.size());
  for (const auto& [hash, block] : blocks_) blocks.push_back(&block);
  std::ranges::sort(blocks, {}, &Block::insertion_index);

  std::vector<VllmEvent> events = {{.type = VllmEvent::Type::kAllBlocksCleared}};
  for (const Block* block : blocks) {
    for (int level = 0; level < std::ssize(kMediumByLevel); ++level) {
      if (block->num_copies_by_level[level] > 0) AppendBlockStored(*block, level, events);
    }
  }
  return events;
}

}  // namespace caravan
