#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/access/client_credentials.h"

namespace caravan {

struct StatsMonitorOptions {
  std::string address;  // The control port.
  ClientCredentials credentials;
  bool json = false;  // Print records as JSON lines instead of the screen.
  bool once = false;  // Print one screen or record, and return.
};

// Prints the server's iteration stats on standard output until the connection is lost.
absl::Status RunStatsMonitor(const StatsMonitorOptions& options);

}  // namespace caravan
