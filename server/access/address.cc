#include "server/access/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <cstring>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace caravan {
namespace {

constexpr absl::string_view kUnixScheme = "unix:";

absl::StatusOr<SocketAddress> ResolveUnixAddress(absl::string_view address) {
  const absl::string_view path = absl::StripPrefix(address, kUnixScheme);
  sockaddr_un unix_address = {.sun_family = AF_UNIX};
  constexpr size_t kMaxPathBytes = sizeof(unix_address.sun_path) - 1;
  // A leading NUL would select the abstract namespace, which has no permissions.
  if (path.empty() || path.size() > kMaxPathBytes || absl::StrContains(path, '\0')) {
    return MakeListenError(
        address, absl::StrCat("the path must have 1 to ", kMaxPathBytes, " bytes, and no NUL"));
  }
  path.copy(unix_address.sun_path, path.size());
  SocketAddress socket_address = {.size = sizeof(unix_address)};
  std::memcpy(&socket_address.storage, &unix_address, sizeof(unix_address));
  return socket_address;
}

}  // namespace

absl::StatusOr<HostPort> ParseHostPort(absl::string_view address) {
  const size_t colon_index = address.rfind(':');
  uint32_t port = 0;
  if (colon_index == absl::string_view::npos || colon_index == 0 ||
      absl::StrContains(address, ',') ||
      !absl::SimpleAtoi(address.substr(colon_index + 1), &port) || port > 65535) {
    return absl::InvalidArgumentError("the address is not a host:port");
  }
  const absl::string_view host =
      absl::StripSuffix(absl::StripPrefix(address.substr(0, colon_index), "["), "]");
  return HostPort{std::string(host), static_cast<int>(port)};
}

std::string FormatHostPort(const HostPort& address) {
  return absl::StrContains(address.host, ':') ? absl::StrCat("[", address.host, "]:", address.port)
                                              : absl::StrCat(address.host, ":", address.port);
}

std::string ReplacePort(absl::string_view address, int port) {
  return absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
}

bool SocketAddress::IsLoopback() const {
  if (storage.ss_family == AF_UNIX) return true;
  if (storage.ss_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(as_sockaddr())->sin6_addr);
  }
  const uint32_t ipv4 = ntohl(reinterpret_cast<const sockaddr_in*>(as_sockaddr())->sin_addr.s_addr);
  return ipv4 >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

std::string SocketAddress::GetUnixPath() const {
  if (storage.ss_family != AF_UNIX) return "";
  return reinterpret_cast<const sockaddr_un*>(as_sockaddr())->sun_path;
}

absl::StatusOr<SocketAddress> ResolveListenAddress(absl::string_view address) {
  if (absl::StartsWith(address, kUnixScheme)) return ResolveUnixAddress(address);
  const absl::StatusOr<HostPort> host_port = ParseHostPort(address);
  if (!host_port.ok()) return MakeListenError(address, host_port.status().message());
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* results = nullptr;
  const int error =
      getaddrinfo(host_port->host.c_str(), absl::StrCat(host_port->port).c_str(), &hints, &results);
  if (error != 0) return MakeListenError(address, gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> results_owner(results, freeaddrinfo);

  const addrinfo* selected_result = results;
  while (selected_result != nullptr && selected_result->ai_family != AF_INET)
    selected_result = selected_result->ai_next;
  if (selected_result == nullptr) selected_result = results;
  SocketAddress socket_address = {.size = selected_result->ai_addrlen};
  std::memcpy(&socket_address.storage, selected_result->ai_addr, selected_result->ai_addrlen);
  return socket_address;
}

absl::StatusOr<std::string> ConvertZmqEndpoint(absl::string_view endpoint) {
  absl::string_view address = endpoint;
  if (absl::ConsumePrefix(&address, "ipc://")) {
    if (absl::StartsWith(address, "@") || address == "*") {
      return MakeListenError(endpoint, "abstract and wildcard paths are not supported");
    }
    return absl::StrCat(kUnixScheme, address);
  }
  if (!absl::ConsumePrefix(&address, "tcp://") || absl::StartsWith(address, kUnixScheme)) {
    return MakeListenError(endpoint, "the endpoint is neither tcp://HOST:PORT nor ipc://PATH");
  }
  const bool has_wildcard_host = absl::StartsWith(address, "*:");
  if (has_wildcard_host) address.remove_prefix(1);
  const std::string host_port = absl::StrCat(has_wildcard_host ? "0.0.0.0" : "", address);
  return absl::EndsWith(host_port, ":*") ? ReplacePort(host_port, 0) : host_port;
}

absl::Status MakeListenError(absl::string_view address, absl::string_view reason) {
  return absl::UnavailableError(absl::StrCat("cannot listen on ", address, ": ", reason));
}

}  // namespace caravan
