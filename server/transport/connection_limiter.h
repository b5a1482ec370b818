#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"

namespace caravan {

// Prevents one tenant, or unauthenticated clients, from exhausting a port's connections. A
// connection belongs to the tenant of its first authenticated call. Thread-safe.
//
// gRPC's health and reflection services need no key and buffer a message of any size, so the
// limiter also bounds the bytes that unauthenticated connections have sent in total.
class ConnectionLimiter {
 public:
  ConnectionLimiter();

  // Call before passing `fd` to the transport, which owns it. At max_connections_, closes the
  // oldest connection of the tenant with the highest connection count. Unauthenticated connections
  // count as one tenant.
  void AddConnection(int fd);

  // `peer_address` is in the format of GetPeerAddress, and `tenant_id` is not empty.
  void AssignTenant(const std::string& peer_address, const std::string& tenant_id);

 private:
  // The transports do not report closed connections, so an entry may be stale.
  struct Connection {
    uint64_t socket_cookie;  // Distinguishes the socket from later ones with the same descriptor.
    std::string peer_address;
    std::string tenant_id;  // Empty until a call authenticates.
    std::list<int>::iterator list_position;
  };

  void RunLoop(const std::stop_token& stop_token);

  // The caller of these four functions must lock mutex_.
  void EvictFromLargestTenant();
  void EnforceUnauthenticatedBytesLimit();
  void CloseConnection(int fd);
  void RemoveEntry(int fd);

  const int64_t max_connections_;

  std::mutex mutex_;  // Guards the three maps below.
  std::condition_variable_any connection_added_;
  absl::flat_hash_map<int, Connection> connections_by_fd_;
  absl::flat_hash_map<std::string, int> unauthenticated_fds_by_peer_;
  absl::node_hash_map<std::string, std::list<int>> fds_by_tenant_id_;  // Oldest first; not empty.

  std::jthread thread_;
};

}  // namespace caravan
