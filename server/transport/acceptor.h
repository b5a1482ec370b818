#pragma once

#include <functional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"

namespace caravan {

// A listening socket and the thread that accepts its connections. It replaces the listener of gRPC
// 1.51, which stops permanently the first time that the process runs out of file descriptors.
class Acceptor {
 public:
  // The callback takes ownership of `connection_fd`.
  using ConnectionCallback = std::function<void(int listener_fd, int connection_fd)>;

  ~Acceptor();

  // Returns the bound address. The destructor removes the file of a Unix socket.
  absl::StatusOr<std::string> Listen(const std::string& address);
  int listener_fd() const { return listener_fd_; }

  // New connections are closed immediately while the process uses more than `max_fd_fraction` of
  // its file descriptor limit.
  void Start(double max_fd_fraction, ConnectionCallback on_connection);
  void Stop();

 private:
  int listener_fd_ = -1;
  std::string unix_path_;
  std::jthread thread_;
};

}  // namespace caravan
