#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace caravan {

// Estimates how much of each request message has arrived. gRPC 1.51 buffers a whole message before
// completing the read or applying the size limit, so the meter polls the kernel's count of each
// connection's received bytes, and divides the unconsumed bytes equally among the connection's
// incomplete messages. Thread-safe.
class UploadMeter {
 public:
  // `is_oversized` means that the message certainly exceeds kMaxMessageBytes.
  using ProgressCallback = std::function<void(int64_t num_bytes, bool is_oversized)>;

 private:
  struct Connection;

  struct UploadState {
    ProgressCallback on_progress;
    int64_t initial_received_bytes;  // The connection's count when the upload started.
    int64_t estimated_bytes = 0;
    int num_polls = 0;
  };

 public:
  // Registers one incomplete message for this object's lifetime.
  class Upload {
   public:
    // `peer` is the call's ServerContext::peer(). `on_progress` runs on the meter's thread whenever
    // the estimate changes, and may run once more after destruction.
    Upload(UploadMeter& meter, const std::string& peer, ProgressCallback on_progress);
    Upload(const Upload&) = delete;
    Upload& operator=(const Upload&) = delete;
    ~Upload();

    // Call if the message has arrived completely.
    void set_message_bytes(int64_t num_bytes) { message_bytes_ = num_bytes; }

   private:
    UploadMeter& meter_;
    std::shared_ptr<Connection> connection_;
    std::list<UploadState>::iterator state_;
    int64_t message_bytes_ = -1;
  };

  UploadMeter() : thread_(std::bind_front(&UploadMeter::RunLoop, this)) {}

  // Call before passing `fd` to gRPC, which owns it.
  void AddConnection(int fd);

 private:
  struct Connection {
    int fd = -1;  // -1 if the peer is unknown.
    std::string peer;
    int64_t consumed_bytes = 0;  // Received bytes that belong to no incomplete message.
    // If true, the estimates may include a cancelled message. Reset when `uploads` is empty.
    bool has_cancelled_upload = false;
    std::list<UploadState> uploads;
  };

  void RunLoop(const std::stop_token& stop_token);
  // Appends the callbacks to run once the lock is released.
  static void PollConnection(Connection& connection, std::vector<std::function<void()>>& callbacks);

  std::mutex mutex_;  // Guards the members from here to is_idle_, and each Connection.
  std::condition_variable_any upload_started_;
  // gRPC does not report closed connections, so an entry stays until its descriptor is reused.
  absl::flat_hash_map<int, std::shared_ptr<Connection>> connections_by_fd_;
  absl::flat_hash_map<std::string, std::shared_ptr<Connection>> connections_by_peer_;
  absl::flat_hash_set<Connection*> uploading_connections_;
  bool is_idle_ = true;  // Set by each poll that finds no upload.

  std::jthread thread_;
};

}  // namespace caravan
