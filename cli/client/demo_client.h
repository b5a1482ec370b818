#pragma once

#include <string>

#include "absl/status/status.h"

namespace caravan {

// Sends several concurrent requests that share a long system prompt to the server at `address`.
// Prints each output, the cached token counts and the throughput on standard output.
absl::Status RunDemoRequests(const std::string& address);

// Calls RunDemoRequests, then prints the resulting stats and KV events. Clears the server's KV
// cache.
absl::Status RunDemoWithMonitoring(const std::string& address, const std::string& control_address);

}  // namespace caravan
