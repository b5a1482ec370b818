#pragma once

#include <algorithm>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/access/admission_controller.h"
#include "server/access/authentication.h"
#include "server/access/memory_budget.h"
#include "server/access/rejection_counters.h"
#include "server/server_options.h"
#include "server/transport/connection_limiter.h"

namespace caravan {

class RequestLogEntry;

// The state shared by the calls that use one set of credentials: authentication, quotas, connection
// limits, timeouts and error reporting. The client port and the HTTP port share one policy.
// Thread-safe.
class CallPolicy {
 public:
  // For a connection's TLS handshake and the start of its protocol.
  static constexpr absl::Duration kHandshakeTimeout = absl::Seconds(20);

  // The references must outlive the policy. `max_fd_fraction` is as in Acceptor::Start.
  CallPolicy(const Authenticator& authenticator, const ServerOptions& options,
             MemoryBudget& memory_budget, RejectionCounters& rejections, double max_fd_fraction)
      : authenticator_(authenticator),
        options_(options),
        memory_budget_(memory_budget),
        rejections_(rejections),
        max_fd_fraction_(max_fd_fraction),
        admission_(options.quota.max_open_requests) {}

  const Authenticator& authenticator() const { return authenticator_; }
  const ServerOptions& options() const { return options_; }
  AdmissionController& admission() { return admission_; }
  const AdmissionController& admission() const { return admission_; }
  ConnectionLimiter& connection_limiter() { return connection_limiter_; }
  double max_fd_fraction() const { return max_fd_fraction_; }

  absl::Duration stall_timeout() const { return absl::Seconds(options_.stall_timeout_seconds); }
  // A short stall timeout must not cancel a large request on a slow link.
  absl::Duration upload_timeout() const { return std::max(stall_timeout(), absl::Seconds(10)); }
  // The time for which a peer may acknowledge neither a ping nor data. A running gRPC C-core client
  // whose application is not in a call reads its socket every 5 s.
  absl::Duration peer_timeout() const { return std::max(stall_timeout(), absl::Seconds(6)); }

  // Applies the connection limits and the peer timeout to a socket that was just accepted.
  void RegisterConnection(int connection_fd);

  MemoryCharge CreateCharge(const std::string& tenant, CallKind kind) {
    return (kind == CallKind::kHealthCheck ? health_check_budget_ : memory_budget_)
        .CreateCharge(tenant);
  }

  // The error for a client that has stopped sending its request, or reading its responses.
  absl::Status MakeStallError(bool is_sending) const;

  // Counts a call's failure, and records it in `log_entry` unless that is null.
  void RecordFailure(const absl::Status& status, bool has_stalled,
                     RequestLogEntry* log_entry) const;

  // Returns the message of `status` for a client, followed by a non-empty `request_id`.
  std::string FormatErrorMessage(const absl::Status& status, absl::string_view request_id) const;

 private:
  static constexpr int64_t kMaxHealthCheckBytes = 16 << 20;

  const Authenticator& authenticator_;
  const ServerOptions& options_;
  MemoryBudget& memory_budget_;
  // Health checks need no key, so they must not be charged to the tenants' memory_budget_.
  MemoryBudget health_check_budget_{kMaxHealthCheckBytes, 2 * kMaxHealthCheckBytes};
  RejectionCounters& rejections_;
  const double max_fd_fraction_;
  ConnectionLimiter connection_limiter_;  // Only used if the ports require authentication.
  AdmissionController admission_;
};

}  // namespace caravan
