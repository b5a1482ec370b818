#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvcache/events/cache_mirror.h"
#include "kvcache/events/kv_event.h"

namespace caravan {

struct KvEventBatch {
  absl::Time time;  // Wall-clock.
  std::vector<KvEvent> events;
  int num_blocks = 0;  // The sum of CountBlocks() over `events`.
};

// Buffers recent KV events for any number of subscribers. Thread-safe, but only one thread may
// append. AppendEvents never waits for more than a few pointer copies, because snapshots come from
// a mirror of the cache that a background thread updates. Subscribers share the buffer and the
// snapshots, of which at most three exist, so memory does not grow with the subscriber count.
class EventLog {
  struct Snapshot;

 public:
  struct SequencedBatch {
    uint64_t sequence_number;  // Consecutive within a subscription, and never 0.
    std::shared_ptr<const KvEventBatch> batch;
  };

  // Not thread-safe. The log must outlive the subscription.
  class Subscription {
   public:
    // Returns nullopt if the subscriber is up to date, and DATA_LOSS if its next batch has been
    // dropped from the buffer.
    absl::StatusOr<std::optional<SequencedBatch>> ReadNextBatch();

   private:
    friend class EventLog;

    absl::StatusOr<std::shared_ptr<const KvEventBatch>> ReadSharedBatch();

    const EventLog* log_ = nullptr;
    std::optional<TenantHash> tenant_hash_;
    std::shared_ptr<const Snapshot> snapshot_;  // Null after its last batch.
    int next_snapshot_index_ = 0;
    int64_t next_position_ = 0;
    uint64_t last_sequence_number_ = 0;
  };

  // Both limits are in the units of KvEvent::CountBlocks. A batch exceeds `max_batch_blocks` only
  // if it is a single event.
  EventLog(int capacity_blocks, int max_batch_blocks);
  ~EventLog();

  // Assigns the events' ids.
  void AppendEvents(std::vector<KvEvent> events);

  // Resumes after the batch with `after_sequence_number`; 0 starts with a snapshot. Returns
  // OUT_OF_RANGE for a number that is too old, is from another process, or is inside a snapshot.
  // If `tenant` is set, other tenants' events are omitted, which may leave a batch empty.
  absl::StatusOr<Subscription> Subscribe(uint64_t after_sequence_number,
                                         std::optional<absl::string_view> tenant = std::nullopt);

 private:
  using Batches = std::deque<std::shared_ptr<const KvEventBatch>>;

  // Maps the cursor `sequence_number + i` to the log position `position + i` of the next batch.
  // Each range starts at a random number, so a cursor from another process matches none. A snapshot
  // of several batches gets its own range, because the log's numbers would be ambiguous for them.
  struct CursorRange {
    uint64_t sequence_number;
    int64_t position;
  };

  struct Snapshot {
    CursorRange cursor_range;  // Starts at its last batch.
    int num_batches = 0;
    int64_t num_preceding_blocks = 0;  // In the log's batches before cursor_range.position.
    Batches batches;  // Guarded by mutex_. Freed once the buffer has dropped the next batch.
  };

  Batches PackBatches(std::vector<KvEvent> events) const;
  // Requires mutex_.
  int64_t end_position() const { return first_position_ + std::ssize(batches_); }
  // Returns null for end_position().
  absl::StatusOr<std::shared_ptr<const KvEventBatch>> GetBatch(int64_t position) const;
  absl::StatusOr<std::shared_ptr<const KvEventBatch>> GetSnapshotBatch(const Snapshot& snapshot,
                                                                       int index) const;
  absl::Status CheckPositionIsBuffered(int64_t position) const;  // Requires mutex_.
  bool ShouldWakeMirrorThread() const;                           // Requires mutex_.
  void RunMirrorLoop();
  void UpdateMirror();  // Requires mirror_mutex_.
  absl::StatusOr<Subscription> ResumeSubscription(uint64_t after_sequence_number);
  Subscription SubscribeWithSnapshot();
  // FreeExpiredSnapshots and CreateSnapshot require mirror_mutex_.
  void FreeExpiredSnapshots();
  std::shared_ptr<Snapshot> CreateSnapshot();

  const int capacity_blocks_;
  const int max_batch_blocks_;
  const CursorRange log_cursor_range_;
  int64_t next_event_id_ = 0;

  mutable std::mutex mutex_;  // Guards the members from batches_ to is_closing_.
  std::condition_variable mirror_wakeup_;
  Batches batches_;
  int64_t first_position_ = 0;  // The position of batches_.front().
  int64_t num_buffered_blocks_ = 0;
  std::deque<CursorRange> snapshot_cursor_ranges_;
  Batches unmirrored_batches_;
  bool is_closing_ = false;

  std::mutex mirror_mutex_;  // Guards the next four members. Locked before mutex_.
  CacheMirror mirror_;
  int64_t mirror_position_ = 0;  // The position of the first batch that mirror_ lacks.
  int64_t num_mirrored_blocks_ = 0;
  std::deque<std::weak_ptr<Snapshot>> snapshots_;  // Oldest first.
  std::jthread mirror_thread_;
};

}  // namespace caravan
