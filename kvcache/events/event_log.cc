#include "kvcache/events/event_log.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/random/random.h"
#include "absl/time/clock.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr int kMaxSnapshotCursorRanges = 1024;

// Waking the mirror thread once for many batches keeps AppendEvents cheap.
constexpr int kMirrorWakeupBatches = 64;

// Below 2^52, so that JavaScript clients can represent the sequence number exactly.
uint64_t GenerateFirstSequenceNumber() {
  return absl::Uniform(absl::BitGen(), uint64_t{1} << 32, uint64_t{1} << 52);
}

std::shared_ptr<const KvEventBatch> FilterBatch(std::shared_ptr<const KvEventBatch> batch,
                                                TenantHash tenant_hash) {
  const auto is_visible = [&](const KvEvent& event) {
    return event.tenant_hash.value_or(tenant_hash) == tenant_hash;
  };
  if (std::ranges::all_of(batch->events, is_visible)) return batch;
  auto filtered_batch = std::make_shared<KvEventBatch>(batch->time);
  for (const KvEvent& event : batch->events | std::views::filter(is_visible)) {
    filtered_batch->events.push_back(event);
    filtered_batch->num_blocks += event.CountBlocks();
  }
  return filtered_batch;
}

}  // namespace

absl::StatusOr<std::optional<EventLog::SequencedBatch>> EventLog::Subscription::ReadNextBatch() {
  ASSIGN_OR_RETURN(std::shared_ptr<const KvEventBatch> batch, ReadSharedBatch());
  if (batch == nullptr) return std::nullopt;
  if (tenant_hash_) batch = FilterBatch(std::move(batch), *tenant_hash_);
  return SequencedBatch{++last_sequence_number_, std::move(batch)};
}

absl::StatusOr<std::shared_ptr<const KvEventBatch>> EventLog::Subscription::ReadSharedBatch() {
  std::shared_ptr<const KvEventBatch> batch;
  if (snapshot_ == nullptr) {
    ASSIGN_OR_RETURN(batch, log_->GetBatch(next_position_));
    if (batch != nullptr) ++next_position_;
  } else {
    ASSIGN_OR_RETURN(batch, log_->GetSnapshotBatch(*snapshot_, next_snapshot_index_));
    if (++next_snapshot_index_ == snapshot_->num_batches) snapshot_.reset();
  }
  return batch;
}

EventLog::EventLog(int capacity_blocks, int max_batch_blocks)
    : capacity_blocks_(capacity_blocks),
      max_batch_blocks_(max_batch_blocks),
      log_cursor_range_{GenerateFirstSequenceNumber(), 0},
      mirror_thread_([this] { RunMirrorLoop(); }) {}

EventLog::~EventLog() {
  const std::scoped_lock lock(mutex_);
  is_closing_ = true;
  mirror_wakeup_.notify_one();
}

void EventLog::AppendEvents(std::vector<KvEvent> events) {
  if (events.empty()) return;
  for (KvEvent& event : events) event.id = next_event_id_++;
  const Batches new_batches = PackBatches(std::move(events));
  const std::scoped_lock lock(mutex_);
  for (const auto& batch : new_batches) {
    batches_.push_back(batch);
    num_buffered_blocks_ += batch->num_blocks;
  }
  unmirrored_batches_.append_range(new_batches);
  if (ShouldWakeMirrorThread()) mirror_wakeup_.notify_one();
  while (num_buffered_blocks_ > capacity_blocks_ && batches_.size() > new_batches.size()) {
    num_buffered_blocks_ -= batches_.front()->num_blocks;
    batches_.pop_front();
    ++first_position_;
  }
}

absl::StatusOr<EventLog::Subscription> EventLog::Subscribe(
    uint64_t after_sequence_number, std::optional<absl::string_view> tenant) {
  absl::StatusOr<Subscription> subscription = after_sequence_number == 0
                                                  ? SubscribeWithSnapshot()
                                                  : ResumeSubscription(after_sequence_number);
  if (subscription.ok()) subscription->tenant_hash_ = tenant.transform(HashTenant);
  return subscription;
}

absl::StatusOr<EventLog::Subscription> EventLog::ResumeSubscription(
    uint64_t after_sequence_number) {
  const std::scoped_lock lock(mutex_);
  std::deque<CursorRange> ranges = snapshot_cursor_ranges_;
  ranges.push_front(log_cursor_range_);
  for (const CursorRange& range : ranges) {
    if (after_sequence_number < range.sequence_number) continue;
    const uint64_t offset = after_sequence_number - range.sequence_number;
    if (offset > end_position() - range.position) continue;
    Subscription subscription;
    subscription.log_ = this;
    subscription.next_position_ = range.position + offset;
    subscription.last_sequence_number_ = after_sequence_number;
    if (subscription.next_position_ >= first_position_) return subscription;
  }
  return absl::OutOfRangeError(absl::StrCat(
      "the events after ", after_sequence_number,
      " have been dropped or are from another process; subscribe from 0 for a snapshot"));
}

// A snapshot is shared until the events after it fill half of the buffer. The other half is the lag
// that a new subscriber may add.
EventLog::Subscription EventLog::SubscribeWithSnapshot() {
  const std::scoped_lock lock(mirror_mutex_);
  UpdateMirror();
  FreeExpiredSnapshots();
  std::shared_ptr<Snapshot> snapshot = snapshots_.empty() ? nullptr : snapshots_.back().lock();
  if (snapshot == nullptr ||
      num_mirrored_blocks_ - snapshot->num_preceding_blocks > capacity_blocks_ / 2) {
    snapshot = CreateSnapshot();
    snapshots_.push_back(snapshot);
  }
  Subscription subscription;
  subscription.log_ = this;
  subscription.next_position_ = snapshot->cursor_range.position;
  subscription.last_sequence_number_ =
      snapshot->cursor_range.sequence_number - snapshot->num_batches;
  subscription.snapshot_ = std::move(snapshot);
  return subscription;
}

// A stalled subscriber would otherwise keep a snapshot from which it cannot continue.
void EventLog::FreeExpiredSnapshots() {
  std::erase_if(snapshots_, [&](const std::weak_ptr<Snapshot>& weak_snapshot) {
    const std::shared_ptr<Snapshot> snapshot = weak_snapshot.lock();
    if (snapshot == nullptr) return true;
    Batches expired_batches;  // Destroyed after the lock is released.
    const std::scoped_lock lock(mutex_);
    if (snapshot->cursor_range.position >= first_position_) return false;
    expired_batches.swap(snapshot->batches);
    return true;
  });
}

std::shared_ptr<EventLog::Snapshot> EventLog::CreateSnapshot() {
  auto snapshot = std::make_shared<Snapshot>();
  snapshot->batches = PackBatches(mirror_.BuildSnapshot());
  snapshot->num_batches = std::ssize(snapshot->batches);
  snapshot->num_preceding_blocks = num_mirrored_blocks_;
  snapshot->cursor_range = {log_cursor_range_.sequence_number + mirror_position_, mirror_position_};
  if (snapshot->num_batches > 1) {
    snapshot->cursor_range.sequence_number = GenerateFirstSequenceNumber();
    const std::scoped_lock lock(mutex_);
    snapshot_cursor_ranges_.push_back(snapshot->cursor_range);
    if (snapshot_cursor_ranges_.size() > kMaxSnapshotCursorRanges) {
      snapshot_cursor_ranges_.pop_front();
    }
  }
  return snapshot;
}

EventLog::Batches EventLog::PackBatches(std::vector<KvEvent> events) const {
  Batches batches;
  std::shared_ptr<KvEventBatch> batch;
  for (KvEvent& event : events) {
    if (batch == nullptr || batch->num_blocks + event.CountBlocks() > max_batch_blocks_) {
      batch = std::make_shared<KvEventBatch>();
      batch->time = absl::Now();
      batches.push_back(batch);
    }
    batch->num_blocks += event.CountBlocks();
    batch->events.push_back(std::move(event));
  }
  return batches;
}

absl::StatusOr<std::shared_ptr<const KvEventBatch>> EventLog::GetBatch(int64_t position) const {
  const std::scoped_lock lock(mutex_);
  RETURN_IF_ERROR(CheckPositionIsBuffered(position));
  return position == end_position() ? nullptr : batches_[position - first_position_];
}

absl::StatusOr<std::shared_ptr<const KvEventBatch>> EventLog::GetSnapshotBatch(
    const Snapshot& snapshot, int index) const {
  const std::scoped_lock lock(mutex_);
  RETURN_IF_ERROR(CheckPositionIsBuffered(snapshot.cursor_range.position));
  return snapshot.batches[index];
}

absl::Status EventLog::CheckPositionIsBuffered(int64_t position) const {
  if (position >= first_position_) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("this subscriber's lag exceeded `event_buffer_size` (",
                                          capacity_blocks_,
                                          " blocks); subscribe from 0 for a snapshot"));
}

bool EventLog::ShouldWakeMirrorThread() const {
  return is_closing_ || unmirrored_batches_.size() >= kMirrorWakeupBatches;
}

void EventLog::RunMirrorLoop() {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      mirror_wakeup_.wait(lock, [this] { return ShouldWakeMirrorThread(); });
      if (is_closing_) return;
    }
    const std::scoped_lock lock(mirror_mutex_);
    UpdateMirror();
  }
}

void EventLog::UpdateMirror() {
  std::unique_lock lock(mutex_);
  const Batches batches = std::exchange(unmirrored_batches_, {});
  lock.unlock();
  for (const auto& batch : batches) {
    // The cache's own events are always consistent, which the random scheduler test checks.
    for (const KvEvent& event : batch->events) mirror_.ApplyEvent(event).IgnoreError();
    num_mirrored_blocks_ += batch->num_blocks;
  }
  mirror_position_ += std::ssize(batches);
}

}  // namespace caravan
