#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvcache/events/event_log.h"
#include "server/access/address.h"
#include "server/kv_events/counters.h"

namespace caravan {

struct ZmqPublisherOptions {
  ListenAddresses listen;  // Only the kv_events endpoints are used.
  std::string topic;
  bool use_sha256_cbor = false;
  bool include_salts = false;
  int buffer_blocks = 0;
  absl::Duration stall_timeout;
};

// Publishes an event log over ZeroMQ in vLLM's format, and serves replays and snapshots. It is one
// subscriber of the log, on its own thread, and it never waits for a peer.
class ZmqPublisher {
 public:
  // Sets the kv_events endpoints of `bound_addresses`. `event_log` and `counters` must outlive the
  // publisher.
  static absl::StatusOr<std::unique_ptr<ZmqPublisher>> Start(const ZmqPublisherOptions& options,
                                                             EventLog& event_log,
                                                             KvEventCounters& counters,
                                                             ListenAddresses& bound_addresses);
  // Publishes AllBlocksCleared.
  ~ZmqPublisher();

  // Signals that the log has new batches. Thread-safe, and never blocks.
  void NotifyAsync();

 private:
  class Loop;

  explicit ZmqPublisher(std::unique_ptr<Loop> loop);

  const std::unique_ptr<Loop> loop_;
};

}  // namespace caravan
