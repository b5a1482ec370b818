#include "server/kv_events/replay_buffer.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace caravan {
namespace {

// A batch ends with the event that reaches either limit, which keeps it under about 200 KiB.
constexpr int kMaxBatchBlocks = 128;
constexpr size_t kMaxBatchTokens = 1 << 13;

}  // namespace

void ReplayBuffer::AppendEvents(std::span<const VllmEvent> events) {
  const bool is_checkpoint =
      !events.empty() && events.front().type == VllmEvent::Type::kAllBlocksCleared;
  if (is_checkpoint) checkpoint_sequence_number_ = end_sequence_number();
  const int64_t num_earlier_blocks = num_buffered_blocks_;
  do {
    size_t num_events = 0;
    size_t num_tokens = 0;
    int num_blocks = 0;
    while (num_events < events.size() && num_blocks < kMaxBatchBlocks &&
           num_tokens < kMaxBatchTokens) {
      const VllmEvent& event = events[num_events++];
      num_blocks += std::max<int>(event.hashes.size(), 1);
      num_tokens += event.tokens.size();
    }
    std::string payload = EncodeVllmBatch(absl::Now(), events.first(num_events), format_);
    payload.shrink_to_fit();
    batches_.emplace_back(std::make_shared<const std::string>(std::move(payload)), num_blocks);
    num_buffered_blocks_ += std::max(num_blocks, 1);
    events = events.subspan(num_events);
  } while (!events.empty());
  if (is_checkpoint) num_checkpoint_blocks_ = num_buffered_blocks_ - num_earlier_blocks;
}

void ReplayBuffer::TrimToCapacity() {
  while (num_buffered_blocks_ > capacity_blocks_ + num_checkpoint_blocks_) {
    num_buffered_blocks_ -= std::max(batches_.front().num_blocks, 1);
    batches_.pop_front();
    ++begin_sequence_number_;
  }
}

}  // namespace caravan
