#include "server/grpc/upload_meter.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "server/limits.h"
#include "server/transport/socket_info.h"

namespace caravan {
namespace {

constexpr std::chrono::milliseconds kUploadPollInterval(5);

// Headers and framing of a complete message.
constexpr int64_t kMessageOverheadBytes = 512;

// Bounds the bytes that flow control lets a client send before the server reads the message.
constexpr int64_t kMaxBytesBeforeRead = 1 << 20;

// If GetReceivedBytes returns 0, a message is estimated at kMaxMessageBytes after this many polls.
constexpr int kMaxUnmeasuredPolls = std::chrono::seconds(1) / kUploadPollInterval;

}  // namespace

UploadMeter::Upload::Upload(UploadMeter& meter, const std::string& peer,
                            ProgressCallback on_progress)
    : meter_(meter) {
  const std::string address = ConvertPeerUri(peer);
  const std::scoped_lock lock(meter_.mutex_);
  const auto entry = meter_.connections_by_peer_.find(address);
  connection_ =
      entry == meter_.connections_by_peer_.end() ? std::make_shared<Connection>() : entry->second;
  state_ = connection_->uploads.insert(connection_->uploads.end(),
                                       {std::move(on_progress), GetReceivedBytes(connection_->fd)});
  meter_.uploading_connections_.insert(connection_.get());
  if (std::exchange(meter_.is_idle_, false)) meter_.upload_started_.notify_one();
}

UploadMeter::Upload::~Upload() {
  const std::scoped_lock lock(meter_.mutex_);
  connection_->consumed_bytes +=
      kMessageOverheadBytes + (message_bytes_ >= 0 ? message_bytes_ : state_->estimated_bytes);
  connection_->uploads.erase(state_);
  connection_->has_cancelled_upload |= message_bytes_ < 0;
  if (!connection_->uploads.empty()) return;
  connection_->has_cancelled_upload = false;
  connection_->consumed_bytes = GetReceivedBytes(connection_->fd);
  meter_.uploading_connections_.erase(connection_.get());
}

void UploadMeter::AddConnection(int fd) {
  const auto connection = std::make_shared<Connection>(fd, GetPeerAddress(fd));
  const std::scoped_lock lock(mutex_);
  if (const auto previous = std::exchange(connections_by_fd_[fd], connection)) {
    const auto entry = connections_by_peer_.find(previous->peer);
    if (entry != connections_by_peer_.end() && entry->second == previous) {
      connections_by_peer_.erase(entry);
    }
  }
  connections_by_peer_[connection->peer] = connection;
}

void UploadMeter::RunLoop(const std::stop_token& stop_token) {
  std::unique_lock lock(mutex_);
  while (upload_started_.wait(lock, stop_token, [this] { return !is_idle_; })) {
    const auto start_time = std::chrono::steady_clock::now();
    std::vector<std::function<void()>> callbacks;
    for (Connection* connection : uploading_connections_) PollConnection(*connection, callbacks);
    const auto poll_duration = std::chrono::steady_clock::now() - start_time;
    lock.unlock();
    for (const std::function<void()>& callback : callbacks) callback();
    // mutex_ is locked for at most 10% of the time.
    std::this_thread::sleep_for(kUploadPollInterval + 10 * poll_duration);
    lock.lock();
    is_idle_ = uploading_connections_.empty();
  }
}

void UploadMeter::PollConnection(Connection& connection,
                                 std::vector<std::function<void()>>& callbacks) {
  const int64_t received_bytes = GetReceivedBytes(connection.fd);
  connection.consumed_bytes = std::min(connection.consumed_bytes, received_bytes);
  const int64_t mean_bytes =
      (received_bytes - connection.consumed_bytes) / std::ssize(connection.uploads);
  for (UploadState& upload : connection.uploads) {
    if (++upload.num_polls == 1) continue;  // Most messages are complete before their second poll.
    int64_t num_bytes = std::clamp<int64_t>(
        received_bytes - upload.initial_received_bytes + kMaxBytesBeforeRead, 0, mean_bytes);
    if (received_bytes == 0 && upload.num_polls > kMaxUnmeasuredPolls) num_bytes = kMaxMessageBytes;
    if (std::exchange(upload.estimated_bytes, num_bytes) == num_bytes) continue;
    // The margin covers the estimate's error. gRPC applies the exact limit to a complete message.
    const bool is_oversized = num_bytes > 2 * kMaxMessageBytes && !connection.has_cancelled_upload;
    callbacks.emplace_back(std::bind_front(upload.on_progress, num_bytes, is_oversized));
  }
}

}  // namespace caravan
