#include "server/kv_events/zmq_publisher.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <list>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "base/clock.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "server/kv_events/event_translator.h"
#include "server/kv_events/replay_buffer.h"
#include "server/kv_events/zmq_socket.h"

namespace caravan {
namespace {

// A subscriber detects a lost batch only from the next one, so an idle stream has empty batches.
constexpr absl::Duration kHeartbeatInterval = absl::Seconds(1);
// libzmq does not signal when one peer's queue has capacity again.
constexpr absl::Duration kReplayRetryInterval = absl::Milliseconds(2);
// Limits the checkpoints that new subscribers cause.
constexpr absl::Duration kSubscriberCheckpointInterval = absl::Seconds(1);

constexpr int kMaxQueuedLiveBatches = 4096;
constexpr int kMaxQueuedReplayBatches = 256;
constexpr int kMaxQueuedSnapshots = 1;
constexpr size_t kMaxOpenReplays = 1024;
constexpr size_t kMaxTopicBytes = 4096;
// Bounds the work for one source, so that it cannot starve the other sources.
constexpr int kMaxMessagesPerIteration = 64;

VllmEventFormat MakeEventFormat(const ZmqPublisherOptions& options) {
  VllmEventFormat format = {options.use_sha256_cbor, options.include_salts};
  // Dynamo and vllm-router reject a batch that has a publisher id, which only snapshots need.
  if (!options.listen.kv_events_snapshot.empty()) {
    absl::BitGen generator;
    for (uint8_t& byte : format.publisher_id.emplace()) byte = absl::Uniform<uint8_t>(generator);
  }
  return format;
}

// Returns the frames that precede a reply from a router socket.
ZmqFrames MakeEnvelope(const std::string& peer_id) {
  ZmqFrames frames;
  frames.emplace_back(peer_id);
  frames.emplace_back();
  return frames;
}

// A valid request is the peer's id, an empty delimiter and one frame of 8 bytes.
bool IsValidRequest(const ZmqFrames& frames) {
  return frames.size() == 3 && frames[1].empty() && frames[2].size() == sizeof(int64_t);
}

}  // namespace

// After Start, only `thread_` uses the members, except for `wakeup_fd_` and `is_notified_`.
class ZmqPublisher::Loop {
 public:
  Loop(const ZmqPublisherOptions& options, EventLog& event_log, KvEventCounters& counters)
      : options_(options),
        event_log_(event_log),
        counters_(counters),
        format_(MakeEventFormat(options)) {}

  ~Loop() {
    if (thread_.request_stop()) {
      eventfd_write(wakeup_fd_, 1);
      thread_.join();
    }
    if (wakeup_fd_ >= 0) close(wakeup_fd_);
  }

  absl::Status Start(ListenAddresses& bound_addresses) {
    if (wakeup_fd_ < 0) return absl::ResourceExhaustedError("cannot create an eventfd");
    const ListenAddresses& listen = options_.listen;
    RETURN_IF_ERROR(WithContext("`listen.kv_events`",
                                Listen(live_socket_, listen.kv_events, bound_addresses.kv_events)));
    RETURN_IF_ERROR(WithContext(
        "`listen.kv_events_replay`",
        Listen(replay_socket_, listen.kv_events_replay, bound_addresses.kv_events_replay)));
    RETURN_IF_ERROR(WithContext(
        "`listen.kv_events_snapshot`",
        Listen(snapshot_socket_, listen.kv_events_snapshot, bound_addresses.kv_events_snapshot)));
    ASSIGN_OR_RETURN(subscription_, event_log_.Subscribe(0));
    thread_ = std::jthread([this](const std::stop_token& stop_token) { Run(stop_token); });
    return absl::OkStatus();
  }

  void NotifyAsync() {
    if (!is_notified_.exchange(true)) eventfd_write(wakeup_fd_, 1);
  }

 private:
  struct Replay {
    std::string peer_id;
    int64_t next_sequence_number;
    int64_t end_sequence_number;
    absl::Time last_progress_time;
  };

  static absl::Status Listen(ZmqSocket& socket, const std::string& endpoint,
                             std::string& bound_endpoint) {
    if (endpoint.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(bound_endpoint, socket.Listen(endpoint));
    return absl::OkStatus();
  }

  void Run(const std::stop_token& stop_token) {
    // A signal would fail libzmq's calls with EINTR.
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    try {
      while (!stop_token.stop_requested()) {
        PublishLogBatches();
        HandleSubscriptions();
        HandleReplayRequests();
        HandleSnapshotRequests();
        replays_.remove_if([this](Replay& replay) { return ContinueReplay(replay); });
        if (GetMonotonicTime() >= next_heartbeat_time_) PublishEvents({});
        WaitForWork();
      }
      PublishEvents(std::vector<VllmEvent>{{.type = VllmEvent::Type::kAllBlocksCleared}});
    } catch (const zmq::error_t& error) {
      spdlog::error("The publisher of `listen.kv_events` has stopped: {}", error.what());
    }
  }

  void WaitForWork() {
    absl::Duration timeout = next_heartbeat_time_ - GetMonotonicTime();
    if (!replays_.empty()) timeout = std::min(timeout, kReplayRetryInterval);
    std::array<zmq::pollitem_t, 4> items = {
        zmq::pollitem_t{.fd = wakeup_fd_, .events = ZMQ_POLLIN}, live_socket_.GetPollItem(),
        replay_socket_.GetPollItem(), snapshot_socket_.GetPollItem()};
    const int64_t timeout_ms =
        absl::ToInt64Milliseconds(absl::Ceil(timeout, absl::Milliseconds(1)));
    if (zmq_poll(items.data(), items.size(), std::max<int64_t>(timeout_ms, 0)) < 0 &&
        errno != EINTR) {
      throw zmq::error_t();
    }
    // In this order, a notification either precedes the next read of the log or writes again.
    eventfd_t num_notifications = 0;
    eventfd_read(wakeup_fd_, &num_notifications);
    is_notified_ = false;
  }

  void PublishLogBatches() {
    for (int i = 0; i < kMaxMessagesPerIteration; ++i) {
      const auto sequenced_batch = subscription_.ReadNextBatch();
      if (!sequenced_batch.ok()) {
        // This thread's lag exceeded the log's buffer. A snapshot starts by clearing all blocks.
        subscription_ = *event_log_.Subscribe(0);
        continue;
      }
      if (!sequenced_batch->has_value()) return;
      const std::vector<VllmEvent> events =
          translator_.TranslateEvents((*sequenced_batch)->batch->events);
      if (!events.empty()) PublishEvents(events);
    }
    NotifyAsync();
  }

  void PublishEvents(std::span<const VllmEvent> events) {
    const int64_t first_sequence_number = buffer_.end_sequence_number();
    buffer_.AppendEvents(events);
    for (int64_t number = first_sequence_number; number < buffer_.end_sequence_number(); ++number) {
      SendBatch(live_socket_, {}, number);
      ++counters_.batch_count;
    }
    buffer_.TrimToCapacity();
    next_heartbeat_time_ = GetMonotonicTime() + kHeartbeatInterval;
  }

  ZmqSocket::SendResult SendBatch(ZmqSocket& socket, ZmqFrames frames, int64_t sequence_number) {
    frames.emplace_back(options_.topic);
    frames.push_back(MakeSequenceFrame(sequence_number));
    frames.push_back(MakeSharedFrame(buffer_.GetBatch(sequence_number).payload));
    return socket.SendMessage(std::move(frames));
  }

  // A checkpoint is part of the live stream, because vllm-router rejects a replayed batch that
  // differs from the live batch with its sequence number.
  void PublishCheckpoint() {
    PublishEvents(translator_.BuildCheckpoint());
    ++counters_.checkpoint_count;
  }

  int64_t FindOrPublishCheckpoint() {
    if (!buffer_.FindCheckpoint()) PublishCheckpoint();
    return *buffer_.FindCheckpoint();
  }

  // A heartbeat makes a new subscriber request what it lacks. If it cannot, it gets a checkpoint.
  void HandleSubscriptions() {
    const ListenAddresses& listen = options_.listen;
    const bool serves_requests =
        !listen.kv_events_replay.empty() || !listen.kv_events_snapshot.empty();
    for (int i = 0; i < kMaxMessagesPerIteration; ++i) {
      const ZmqFrames frames = live_socket_.ReceiveMessage();
      if (frames.empty()) break;
      // The first byte is 1 to subscribe and 0 to unsubscribe.
      if (!frames[0].to_string_view().starts_with('\1')) continue;
      next_heartbeat_time_ = GetMonotonicTime();
      needs_checkpoint_ = !serves_requests;
    }
    if (needs_checkpoint_ && GetMonotonicTime() >= next_subscriber_checkpoint_time_) {
      PublishCheckpoint();
      needs_checkpoint_ = false;
      next_subscriber_checkpoint_time_ = GetMonotonicTime() + kSubscriberCheckpointInterval;
    }
  }

  void HandleReplayRequests() {
    for (int i = 0; i < kMaxMessagesPerIteration; ++i) {
      const ZmqFrames frames = replay_socket_.ReceiveMessage();
      if (frames.empty()) return;
      if (!IsValidRequest(frames)) {
        ++counters_.invalid_request_count;
        continue;
      }
      ++counters_.replay_request_count;
      int64_t sequence_number = ParseSequenceFrame(frames[2]);
      if (sequence_number < buffer_.begin_sequence_number()) {
        sequence_number = FindOrPublishCheckpoint();
      }
      // A peer's new request replaces its unfinished one.
      std::string peer_id = frames[0].to_string();
      replays_.remove_if([&](const Replay& replay) { return replay.peer_id == peer_id; });
      if (replays_.size() == kMaxOpenReplays) replays_.pop_front();
      replays_.emplace_back(std::move(peer_id), sequence_number, buffer_.end_sequence_number(),
                            GetMonotonicTime());
    }
  }

  // Sends batches until the peer's queue is full. Returns true if the replay has ended. If its next
  // batch has been dropped it ends early, and the peer's next request gets a checkpoint.
  bool ContinueReplay(Replay& replay) {
    auto result = ZmqSocket::SendResult::kSent;
    while (replay.next_sequence_number < replay.end_sequence_number &&
           replay.next_sequence_number >= buffer_.begin_sequence_number()) {
      result = SendBatch(replay_socket_, MakeEnvelope(replay.peer_id), replay.next_sequence_number);
      if (result != ZmqSocket::SendResult::kSent) break;
      ++replay.next_sequence_number;
      replay.last_progress_time = GetMonotonicTime();
    }
    if (result == ZmqSocket::SendResult::kSent) {
      ZmqFrames end_marker = MakeEnvelope(replay.peer_id);
      end_marker.emplace_back();
      end_marker.push_back(MakeSequenceFrame(-1));
      end_marker.emplace_back();
      result = replay_socket_.SendMessage(std::move(end_marker));
    }
    return result != ZmqSocket::SendResult::kQueueFull ||
           GetMonotonicTime() - replay.last_progress_time > options_.stall_timeout;
  }

  // The reply is the last sequence number, the publisher id and the batches from a checkpoint.
  void HandleSnapshotRequests() {
    for (int i = 0; i < kMaxMessagesPerIteration; ++i) {
      const ZmqFrames frames = snapshot_socket_.ReceiveMessage();
      if (frames.empty()) return;
      if (!IsValidRequest(frames) || frames[2].to_string_view() != "snapshot") {
        ++counters_.invalid_request_count;
        continue;
      }
      ++counters_.snapshot_request_count;
      const int64_t checkpoint_number = FindOrPublishCheckpoint();
      ZmqFrames reply = MakeEnvelope(frames[0].to_string());
      reply.push_back(MakeSequenceFrame(buffer_.end_sequence_number() - 1));
      reply.emplace_back(format_.publisher_id->data(), format_.publisher_id->size());
      for (int64_t number = checkpoint_number; number < buffer_.end_sequence_number(); ++number) {
        const ReplayBuffer::Batch& batch = buffer_.GetBatch(number);
        if (batch.num_blocks > 0) reply.push_back(MakeSharedFrame(batch.payload));
      }
      snapshot_socket_.SendMessage(std::move(reply));
    }
  }

  const ZmqPublisherOptions options_;
  EventLog& event_log_;
  KvEventCounters& counters_;
  const VllmEventFormat format_;
  EventLog::Subscription subscription_;
  EventTranslator translator_{format_};
  ReplayBuffer buffer_{options_.buffer_blocks, format_};
  std::list<Replay> replays_;  // Oldest first.
  absl::Time next_heartbeat_time_ = absl::InfinitePast();
  absl::Time next_subscriber_checkpoint_time_ = absl::InfinitePast();
  bool needs_checkpoint_ = false;

  zmq::context_t context_;
  ZmqSocket live_socket_{context_, zmq::socket_type::xpub, kMaxQueuedLiveBatches,
                         options_.stall_timeout};
  ZmqSocket replay_socket_{context_, zmq::socket_type::router, kMaxQueuedReplayBatches,
                           options_.stall_timeout};
  ZmqSocket snapshot_socket_{context_, zmq::socket_type::router, kMaxQueuedSnapshots,
                             options_.stall_timeout};

  const int wakeup_fd_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  std::atomic<bool> is_notified_ = false;
  std::jthread thread_;
};

absl::StatusOr<std::unique_ptr<ZmqPublisher>> ZmqPublisher::Start(
    const ZmqPublisherOptions& options, EventLog& event_log, KvEventCounters& counters,
    ListenAddresses& bound_addresses) {
  if (options.topic.size() > kMaxTopicBytes) {
    return InvalidArgument("`kv_events_topic` has %d bytes, but the limit is %d",
                           options.topic.size(), kMaxTopicBytes);
  }
  try {
    auto loop = std::make_unique<Loop>(options, event_log, counters);
    RETURN_IF_ERROR(loop->Start(bound_addresses));
    return std::unique_ptr<ZmqPublisher>(new ZmqPublisher(std::move(loop)));
  } catch (const zmq::error_t& error) {
    return absl::UnavailableError(absl::StrCat("`listen.kv_events`: ", error.what()));
  }
}

ZmqPublisher::ZmqPublisher(std::unique_ptr<Loop> loop) : loop_(std::move(loop)) {}

ZmqPublisher::~ZmqPublisher() = default;

void ZmqPublisher::NotifyAsync() { loop_->NotifyAsync(); }

}  // namespace caravan
