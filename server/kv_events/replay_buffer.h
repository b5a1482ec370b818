#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "server/kv_events/vllm_event.h"

namespace caravan {

// Numbers and encodes the batches of one stream, and keeps the latest ones. A sequence number has
// one payload, which the live stream, the replays and the snapshots share.
class ReplayBuffer {
 public:
  struct Batch {
    std::shared_ptr<const std::string> payload;
    int num_blocks;  // 0 for a heartbeat, and at least 1 for each event.
  };

  // `capacity_blocks` excludes the latest checkpoint, so one of any size can be replayed. A
  // heartbeat counts as one block.
  ReplayBuffer(int capacity_blocks, const VllmEventFormat& format)
      : capacity_blocks_(capacity_blocks), format_(format) {}

  // Appends batches of bounded size, or a heartbeat if there are no events. Only the first event
  // may be AllBlocksCleared, which makes `events` a checkpoint.
  void AppendEvents(std::span<const VllmEvent> events);

  // Drops the oldest batches beyond the capacity.
  void TrimToCapacity();

  int64_t begin_sequence_number() const { return begin_sequence_number_; }
  int64_t end_sequence_number() const { return begin_sequence_number_ + std::ssize(batches_); }
  // Requires a number from begin_sequence_number() to before end_sequence_number().
  const Batch& GetBatch(int64_t sequence_number) const {
    return batches_[sequence_number - begin_sequence_number_];
  }

  // Returns the latest batch that starts with AllBlocksCleared, unless it has been dropped. That
  // batch and the later ones describe the whole cache.
  std::optional<int64_t> FindCheckpoint() const {
    if (checkpoint_sequence_number_ < begin_sequence_number_) return std::nullopt;
    return checkpoint_sequence_number_;
  }

 private:
  const int capacity_blocks_;
  const VllmEventFormat format_;
  std::deque<Batch> batches_;
  int64_t begin_sequence_number_ = 0;
  int64_t num_buffered_blocks_ = 0;
  int64_t checkpoint_sequence_number_ = -1;
  int64_t num_checkpoint_blocks_ = 0;
};

}  // namespace caravan
