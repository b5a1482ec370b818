#include "server/transport/acceptor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "base/status.h"
#include "server/access/address.h"

namespace caravan {
namespace {

// A killed server leaves its socket file, which refuses connections and makes bind fail.
void RemoveStaleUnixSocket(const SocketAddress& address) {
  std::error_code error;
  if (!std::filesystem::is_socket(address.GetUnixPath(), error)) return;
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return;
  if (connect(fd, address.as_sockaddr(), address.size) != 0 && errno == ECONNREFUSED) {
    std::filesystem::remove(address.GetUnixPath(), error);
  }
  close(fd);
}

}  // namespace

Acceptor::~Acceptor() {
  // Before Stop, after which another server may replace the file.
  if (!unix_path_.empty()) unlink(unix_path_.c_str());
  Stop();
  if (listener_fd_ >= 0) close(listener_fd_);
}

absl::StatusOr<std::string> Acceptor::Listen(const std::string& address) {
  ASSIGN_OR_RETURN(const SocketAddress resolved_address, ResolveListenAddress(address));
  const bool is_unix = resolved_address.storage.ss_family == AF_UNIX;
  if (is_unix) RemoveStaleUnixSocket(resolved_address);
  listener_fd_ = socket(resolved_address.as_sockaddr()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int enable = 1;
  sockaddr_in6 bound_address = {};  // The port has the same offset in sockaddr_in.
  socklen_t bound_address_size = sizeof(bound_address);
  // Connections inherit TCP_NODELAY.
  if (listener_fd_ < 0 ||
      setsockopt(listener_fd_, SOL_SOCKET, SO_REUSEADDR, &enable, sizeof(enable)) != 0 ||
      (!is_unix &&
       setsockopt(listener_fd_, IPPROTO_TCP, TCP_NODELAY, &enable, sizeof(enable)) != 0) ||
      bind(listener_fd_, resolved_address.as_sockaddr(), resolved_address.size) != 0 ||
      listen(listener_fd_, SOMAXCONN) != 0 ||
      getsockname(listener_fd_, reinterpret_cast<sockaddr*>(&bound_address), &bound_address_size) !=
          0) {
    return MakeListenError(address, std::strerror(errno));
  }
  unix_path_ = resolved_address.GetUnixPath();
  return is_unix ? address : ReplacePort(address, ntohs(bound_address.sin6_port));
}

void Acceptor::Start(double max_fd_fraction, ConnectionCallback on_connection) {
  const double max_fd = max_fd_fraction * sysconf(_SC_OPEN_MAX);
  thread_ = std::jthread(
      [this, max_fd, on_connection = std::move(on_connection)](const std::stop_token& stop_token) {
        while (!stop_token.stop_requested()) {
          const int fd = accept4(listener_fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
          if (fd < 0) {
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
          } else if (fd > max_fd) {  // The kernel always allocates the lowest free descriptor.
            close(fd);
          } else {
            on_connection(listener_fd_, fd);
          }
        }
      });
}

void Acceptor::Stop() {
  if (!thread_.request_stop()) return;
  shutdown(listener_fd_, SHUT_RDWR);  // Unblocks accept4.
  thread_.join();
}

}  // namespace caravan
