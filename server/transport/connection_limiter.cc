#include "server/transport/connection_limiter.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>
#include <vector>

#include "server/transport/socket_info.h"

namespace caravan {
namespace {

// Bounds the memory of connections if the limit on open files is very high.
constexpr int64_t kMaxConnectionsPerPort = 16384;

constexpr int64_t kMaxUnauthenticatedBytes = int64_t{64} << 20;
constexpr std::chrono::milliseconds kUnauthenticatedPollInterval(20);

// Returns 0 if `fd` is not a socket.
uint64_t GetSocketCookie(int fd) {
  uint64_t cookie = 0;
  socklen_t size = sizeof(cookie);
  getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &size);
  return cookie;
}

}  // namespace

// The limiters of the client and control credentials together stay below the descriptor count at
// which Acceptor rejects connections.
ConnectionLimiter::ConnectionLimiter()
    : max_connections_(std::min<int64_t>(sysconf(_SC_OPEN_MAX) / 3, kMaxConnectionsPerPort)),
      thread_(std::bind_front(&ConnectionLimiter::RunLoop, this)) {}

void ConnectionLimiter::AddConnection(int fd) {
  Connection connection = {GetSocketCookie(fd), GetPeerAddress(fd)};
  if (connection.socket_cookie == 0) return;  // The kernel has no SO_COOKIE.
  const std::scoped_lock lock(mutex_);
  // The kernel allocates the lowest free descriptor, so stale entries do not accumulate.
  if (connections_by_fd_.contains(fd)) RemoveEntry(fd);
  if (std::ssize(connections_by_fd_) >= max_connections_) EvictFromLargestTenant();
  std::list<int>& fds = fds_by_tenant_id_[""];
  connection.list_position = fds.insert(fds.end(), fd);
  unauthenticated_fds_by_peer_[connection.peer_address] = fd;
  connections_by_fd_.emplace(fd, std::move(connection));
  connection_added_.notify_one();
}

void ConnectionLimiter::AssignTenant(const std::string& peer_address,
                                     const std::string& tenant_id) {
  const std::scoped_lock lock(mutex_);
  const auto entry = unauthenticated_fds_by_peer_.find(peer_address);
  if (entry == unauthenticated_fds_by_peer_.end()) return;
  const int fd = entry->second;
  const uint64_t socket_cookie = connections_by_fd_.at(fd).socket_cookie;
  RemoveEntry(fd);
  std::list<int>& fds = fds_by_tenant_id_[tenant_id];
  connections_by_fd_[fd] = {socket_cookie, peer_address, tenant_id, fds.insert(fds.end(), fd)};
}

void ConnectionLimiter::RunLoop(const std::stop_token& stop_token) {
  std::unique_lock lock(mutex_);
  while (!stop_token.stop_requested() && connection_added_.wait(lock, stop_token, [this] {
    return fds_by_tenant_id_.contains("");
  })) {
    const auto start_time = std::chrono::steady_clock::now();
    EnforceUnauthenticatedBytesLimit();
    // mutex_ is locked for at most 10% of the time.
    const auto poll_duration = std::chrono::steady_clock::now() - start_time;
    lock.unlock();
    std::this_thread::sleep_for(kUnauthenticatedPollInterval + 10 * poll_duration);
    lock.lock();
  }
}

void ConnectionLimiter::EvictFromLargestTenant() {
  const auto count_connections = [](const auto& entry) { return entry.second.size(); };
  CloseConnection(
      std::ranges::max_element(fds_by_tenant_id_, {}, count_connections)->second.front());
}

void ConnectionLimiter::EnforceUnauthenticatedBytesLimit() {
  std::vector<std::pair<int64_t, int>> received_bytes_and_fds;
  int64_t total_bytes = 0;
  const std::list<int>& fds = fds_by_tenant_id_.at("");
  // A copy, because RemoveEntry changes the list.
  for (const int fd : std::vector<int>(fds.begin(), fds.end())) {
    if (GetSocketCookie(fd) != connections_by_fd_.at(fd).socket_cookie) {
      RemoveEntry(fd);
    } else {
      total_bytes += received_bytes_and_fds.emplace_back(GetReceivedBytes(fd), fd).first;
    }
  }
  if (total_bytes <= kMaxUnauthenticatedBytes) return;
  std::ranges::sort(received_bytes_and_fds, std::greater());
  for (const auto& [received_bytes, fd] : received_bytes_and_fds) {
    CloseConnection(fd);
    total_bytes -= received_bytes;
    if (total_bytes <= kMaxUnauthenticatedBytes) return;
  }
}

void ConnectionLimiter::CloseConnection(int fd) {
  // The transport may close `fd` at any time, but the duplicate keeps referring to one socket.
  const int duplicate_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  const bool is_open = GetSocketCookie(duplicate_fd) == connections_by_fd_.at(fd).socket_cookie;
  if (is_open) shutdown(duplicate_fd, SHUT_RDWR);
  if (duplicate_fd >= 0) close(duplicate_fd);
  RemoveEntry(fd);
}

void ConnectionLimiter::RemoveEntry(int fd) {
  const Connection connection = std::move(connections_by_fd_.extract(fd).mapped());
  const auto peer_entry = unauthenticated_fds_by_peer_.find(connection.peer_address);
  if (peer_entry != unauthenticated_fds_by_peer_.end() && peer_entry->second == fd) {
    unauthenticated_fds_by_peer_.erase(peer_entry);
  }
  std::list<int>& fds = fds_by_tenant_id_.at(connection.tenant_id);
  fds.erase(connection.list_position);
  if (fds.empty()) fds_by_tenant_id_.erase(connection.tenant_id);
}

}  // namespace caravan
