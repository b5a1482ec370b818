#include "server/transport/call_policy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/engine/request_id.h"
#include "server/engine/request_log.h"

namespace caravan {

void CallPolicy::RegisterConnection(int connection_fd) {
  // HTTP/1.1 has no pings, and gRPC sends none while a connection has no call or its send buffer is
  // full, so the kernel has to detect a dead peer.
  const int enable = 1;
  const int peer_timeout_ms = static_cast<int>(absl::ToInt64Milliseconds(peer_timeout()));
  setsockopt(connection_fd, SOL_SOCKET, SO_KEEPALIVE, &enable, sizeof(enable));
  setsockopt(connection_fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &peer_timeout_ms,
             sizeof(peer_timeout_ms));
  if (authenticator_.GetSecurity()->RequiresAuthentication()) {
    connection_limiter_.AddConnection(connection_fd);
  }
}

absl::Status CallPolicy::MakeStallError(bool is_sending) const {
  return absl::ResourceExhaustedError(
      absl::StrFormat("the client %s within the `stall_timeout_seconds` of %g s",
                      is_sending ? "did not finish sending its request" : "read no message",
                      options_.stall_timeout_seconds));
}

void CallPolicy::RecordFailure(const absl::Status& status, bool has_stalled,
                               RequestLogEntry* log_entry) const {
  if (has_stalled) {
    ++rejections_.stalled_count;
  } else {
    rejections_.RecordStatus(status);
  }
  if (log_entry == nullptr) return;
  has_stalled ? log_entry->RecordStall() : log_entry->RecordFailure(status.code());
}

std::string CallPolicy::FormatErrorMessage(const absl::Status& status,
                                           absl::string_view request_id) const {
  std::string message = options_.format_error_message
                            ? options_.format_error_message(status.message())
                            : std::string(status.message());
  if (!request_id.empty()) {
    absl::StrAppend(&message, " (request_id: ", EncodeRequestId(request_id), ")");
  }
  return message;
}

}  // namespace caravan
