#include "server/api/trtllm/events.h"

#include <utility>
#include <variant>

namespace caravan {
namespace {

// Omits each block's cache level, because a router counts copies per level and a removal event does
// not have one.
void FillStoredBlocks(const KvEvent::Stored& stored, trtllm::KvBlocksStored& message) {
  if (stored.parent_hash) {
    message.set_parent_block_hash(static_cast<int64_t>(*stored.parent_hash));
  }
  for (const StoredBlock& block : stored.blocks) {
    trtllm::KvBlock& block_message = *message.add_blocks();
    block_message.set_block_hash(static_cast<int64_t>(block.hash));
    block_message.mutable_token_ids()->Add(block.tokens.begin(), block.tokens.end());
    block_message.set_block_size(block_message.token_ids_size());
    if (stored.adapter != nullptr) block_message.set_lora_id(stored.adapter->id);
  }
}

}  // namespace

trtllm::KvEventBatch BuildTrtllmEventBatch(const EventLog::SequencedBatch& sequenced_batch) {
  trtllm::KvEventBatch batch;
  batch.set_sequence_number(sequenced_batch.sequence_number);
  batch.set_timestamp(absl::ToDoubleSeconds(sequenced_batch.batch->time - absl::UnixEpoch()));
  for (const KvEvent& event : sequenced_batch.batch->events) {
    trtllm::KvCacheEvent message;
    message.set_event_id(event.id);
    if (const auto* stored = std::get_if<KvEvent::Stored>(&event.change)) {
      FillStoredBlocks(*stored, *message.mutable_stored());
    } else if (const auto* removed = std::get_if<KvEvent::Removed>(&event.change)) {
      message.mutable_removed()->mutable_block_hashes()->Add(removed->hashes.begin(),
                                                             removed->hashes.end());
    } else if (std::holds_alternative<KvEvent::Cleared>(event.change)) {
      message.mutable_cleared();
    } else {
      continue;
    }
    *batch.add_events() = std::move(message);
  }
  return batch;
}

}  // namespace caravan
