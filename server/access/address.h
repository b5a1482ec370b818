#pragma once

#include <sys/socket.h>

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace caravan {

// An address is host:port or unix:PATH. Port 0 requests an ephemeral port.
struct ListenAddresses {
  std::string client = "127.0.0.1:50051";
  std::string control = "127.0.0.1:50052";
  std::string metrics = "127.0.0.1:9464";
  std::string http;  // The OpenAI API. The port stays closed if this is empty.
  // ZeroMQ endpoints: tcp://HOST:PORT or ipc://PATH. Each stays closed if it is empty.
  std::string kv_events;
  std::string kv_events_replay;
  std::string kv_events_snapshot;
};

inline ListenAddresses GetEphemeralLoopbackAddresses() {
  return {"127.0.0.1:0", "127.0.0.1:0", "127.0.0.1:0"};
}

struct HostPort {
  std::string host;  // Without the brackets of an IPv6 literal.
  int port = 0;
};

// Parses host:port or [host]:port. The error is INVALID_ARGUMENT and does not repeat `address`.
absl::StatusOr<HostPort> ParseHostPort(absl::string_view address);

// The inverse of ParseHostPort.
std::string FormatHostPort(const HostPort& address);

// Returns `address` with its port replaced by `port`.
std::string ReplacePort(absl::string_view address, int port);

struct SocketAddress {
  const sockaddr* as_sockaddr() const { return reinterpret_cast<const sockaddr*>(&storage); }
  bool IsLoopback() const;  // True for a Unix socket too.

  // Empty unless this is a Unix socket.
  std::string GetUnixPath() const;

  sockaddr_storage storage = {};
  socklen_t size = 0;
};

// Resolves unix:PATH, or a host name to one of its addresses, preferring IPv4. Errors are from
// MakeListenError.
absl::StatusOr<SocketAddress> ResolveListenAddress(absl::string_view address);

// Converts tcp://HOST:PORT to HOST:PORT, and ipc://PATH to unix:PATH. The HOST `*` is 0.0.0.0, and
// the PORT `*` is 0. Errors are from MakeListenError.
absl::StatusOr<std::string> ConvertZmqEndpoint(absl::string_view endpoint);

// UNAVAILABLE: "cannot listen on ADDRESS: REASON".
absl::Status MakeListenError(absl::string_view address, absl::string_view reason);

}  // namespace caravan
