#pragma once

// The properties of a TCP connection that gRPC 1.51 does not expose.

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

// Returns 0 if tcpi_bytes_received is not available, as under gVisor.
int64_t GetReceivedBytes(int fd);

// Returns "HOST:PORT", without brackets and with an IPv4-mapped address as IPv4.
std::string GetPeerAddress(int fd);

// Converts gRPC's "ipv4:HOST:PORT" or "ipv6:%5BHOST%5D:PORT" to the format of GetPeerAddress.
std::string ConvertPeerUri(absl::string_view uri);

}  // namespace caravan
