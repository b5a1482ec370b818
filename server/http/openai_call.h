#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/access/browser_policy.h"
#include "server/api/openai/service.h"
#include "server/http/http_exchange.h"
#include "server/http/openai_routes.h"
#include "server/transport/call_policy.h"
#include "server/transport/tenant_task_pool.h"

namespace caravan {

// One request to the OpenAI port: access control when its head arrives, memory charges while its
// body arrives, admission, its handler on a task thread, and then the response. Its state is
// accessed only on the listener's thread.
class OpenAiCall final : public HttpExchange, public std::enable_shared_from_this<OpenAiCall> {
 public:
  struct Dependencies {
    CallPolicy& policy;
    const BrowserPolicy& browser_policy;
    const OpenAiService& service;
    TenantTaskPool& task_pool;
    EventLoop& loop;
  };

  OpenAiCall(const Dependencies& dependencies, Waker wake)
      : dependencies_(dependencies), wake_(std::move(wake)) {}

  void HandleHead(const HttpRequestHead& head, const HttpPeer& peer) override;
  void HandleBodyBytes(absl::string_view bytes) override;
  void HandleRequestEnd() override;
  void HandleRequestError(const HttpError& error) override;
  std::optional<HttpResponsePart> PollResponse() override;
  void HandleDisconnect(bool has_stalled) override;

 private:
  struct HandlerTask;

  CallPolicy& policy() const { return dependencies_.policy; }

  // Returns true if the request is a CORS preflight from an allowed origin.
  bool AddCorsHeaders(const HttpRequestHead& head);
  absl::Status AcceptHead(const HttpRequestHead& head, const HttpPeer& peer);
  absl::Status ReserveBodyCapacity(size_t num_bytes);
  absl::Status EnqueueHandler();
  void FinishHandler(HandlerTask& task);

  std::optional<HttpResponsePart> PollResponder();
  HttpResponsePart CreateErrorPart();
  HttpResponsePart CreatePart(std::string body, HttpResponsePart::Position position);

  // Releases the quota slot and the responder, and records `status` unless the call already failed.
  void FailCall(const absl::Status& status, bool has_stalled = false);

  const Dependencies dependencies_;
  const Waker wake_;

  const OpenAiRoute* route_ = nullptr;
  std::string path_suffix_;
  std::string tenant_id_;
  std::string request_id_;  // Empty unless the call is a generation.
  std::shared_ptr<RequestLogEntry> log_entry_;
  std::unique_ptr<QuotaLease> lease_;

  std::optional<MemoryCharge> transport_memory_;  // The call, and the part that is being written.
  std::optional<MemoryCharge> body_memory_;
  std::string body_;

  HttpHeaders response_headers_;
  bool has_empty_response_ = false;  // A health check or a preflight, which has no handler.
  OpenAiResponse response_;
  bool has_started_response_ = false;
  bool is_at_event_boundary_ = true;
  absl::Status status_;
};

}  // namespace caravan
