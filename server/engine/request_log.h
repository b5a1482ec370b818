#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/access/tenant_identity.h"
#include "server/engine/request_output.h"

namespace caravan {

// The log line of one generation request. The transport and the engine share ownership, and the
// destructor writes the line, which contains no prompt or output text. Thread-safe.
class RequestLogEntry {
 public:
  // Rate-limits the lines of rejected requests, which a client can send at any rate.
  static constexpr int kMaxRejectionsPerTenantPerSecond = 32;

  RequestLogEntry(TenantIdentity tenant, absl::string_view method, std::string request_id)
      : tenant_(std::move(tenant)), method_(method), request_id_(std::move(request_id)) {}
  ~RequestLogEntry();

  void SetRequestId(std::string request_id);

  // Requires `output.final_status`. For a call that has several prompts, the counts add up, and the
  // total time ends with the last output.
  void RecordFinalOutput(const RequestOutput& output);

  // The first failure of the call is the request's outcome, regardless of how the engine ends it.
  void RecordFailure(absl::StatusCode code);
  void RecordStall();

 private:
  void SetCallOutcome(std::string outcome);

  const TenantIdentity tenant_;
  const std::string method_;

  std::mutex mutex_;  // Guards the members below.
  std::string request_id_;
  std::string call_outcome_;
  std::string engine_outcome_;
  std::optional<RequestOutput> final_output_;  // Without tokens. Unset for a rejected request.
};

}  // namespace caravan
