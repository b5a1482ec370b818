#pragma once

#include <string>

#include "absl/status/status.h"
#include "caravan/v1/control.pb.h"
#include "server/access/client_credentials.h"

namespace caravan {

struct EventMonitorOptions {
  std::string address;  // The control port.
  ClientCredentials credentials;
  bool json = false;  // Print each batch as a JSON line.
};

// Prints the server's KV events on standard output. After the first successful connection, it
// resubscribes whenever the server restarts or the subscription's lag exceeds the event buffer.
absl::Status RunEventMonitor(const EventMonitorOptions& options);

// Returns one line per event.
std::string FormatKvEvents(const v1::KvEventBatch& batch);

}  // namespace caravan
