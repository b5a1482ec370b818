#include "server/http/openai_call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"
#include "server/api/openai/error.h"
#include "server/engine/request_id.h"
#include "server/engine/request_log.h"

namespace caravan {
namespace {

// The connection with its TLS session, this class, and a small response part.
constexpr int64_t kHttpCallOverheadBytes = 24 << 10;
constexpr int64_t kSmallPartBytes = 4 << 10;

using Position = HttpResponsePart::Position;

}  // namespace

// The state that moves to a task thread and back. The members are destroyed in reverse order.
struct OpenAiCall::HandlerTask {
  MemoryCharge body_memory;
  CallContext context;
  std::string path_suffix;
  std::string body;
  absl::StatusOr<OpenAiResponse> response = absl::CancelledError();
};

// --- Receiving the request

void OpenAiCall::HandleHead(const HttpRequestHead& head, const HttpPeer& peer) {
  has_empty_response_ = AddCorsHeaders(head);
  if (has_empty_response_) return;
  if (const absl::Status status = AcceptHead(head, peer); !status.ok()) FailCall(status);
}

bool OpenAiCall::AddCorsHeaders(const HttpRequestHead& head) {
  const absl::string_view origin = head.FindHeader("origin");
  if (!dependencies_.browser_policy.IsOriginAllowed(origin)) return false;
  response_headers_ = {{"Access-Control-Allow-Origin", std::string(origin)},
                       {"Access-Control-Expose-Headers", kRequestIdHeader},
                       {"Vary", "Origin"}};
  if (head.method != "OPTIONS") return false;
  // The wildcard does not include Authorization.
  response_headers_.emplace_back("Access-Control-Allow-Headers", "*, Authorization");
  response_headers_.emplace_back("Access-Control-Allow-Methods", "GET, POST");
  response_headers_.emplace_back("Access-Control-Max-Age", "600");
  return true;
}

absl::Status OpenAiCall::AcceptHead(const HttpRequestHead& head, const HttpPeer& peer) {
  RETURN_IF_ERROR(dependencies_.browser_policy.CheckRequest(
      {.origin = head.FindHeader("origin"),
       .host = head.FindHeader("host"),
       .sec_fetch_site = head.FindHeader("sec-fetch-site")}));
  route_ = FindOpenAiRoute(head.path);
  if (route_ != nullptr && route_->kind == CallKind::kHealthCheck) {
    RETURN_IF_ERROR(CheckRouteAcceptsRequest(route_, head));
    has_empty_response_ = true;
    return policy().admission().GetServingStatus();
  }

  // vllm-router probes this path without a key, and ignores the KV events unless it gets 404.
  if (head.path == "/kv_event_sources") return CheckRouteAcceptsRequest(route_, head);

  // An unauthenticated generation call gets a request id, but no log entry.
  const bool is_generation = route_ != nullptr && route_->kind == CallKind::kGeneration;
  const absl::string_view id_header = is_generation ? head.FindHeader(kRequestIdHeader) : "";
  const absl::Status id_status = ValidateRequestId(kRequestIdHeader, id_header);
  if (is_generation) {
    request_id_ =
        id_status.ok() && !id_header.empty() ? std::string(id_header) : GenerateRequestId();
  }
  ASSIGN_OR_RETURN(const TenantIdentity tenant,
                   policy().authenticator().AuthenticateTenant(
                       {.authorization_header = head.FindHeader("authorization"),
                        .certificate_pem = peer.certificates.certificate_pem,
                        .intermediates_pem = peer.certificates.intermediates_pem}));
  tenant_id_ = tenant.id;
  if (!tenant.id.empty()) policy().connection_limiter().AssignTenant(peer.address, tenant.id);
  if (is_generation) {
    log_entry_ = std::make_shared<RequestLogEntry>(tenant, route_->path, request_id_);
  }
  RETURN_IF_ERROR(CheckRouteAcceptsRequest(route_, head));
  RETURN_IF_ERROR(id_status);

  path_suffix_ = head.path.substr(route_->path.size());
  transport_memory_.emplace(policy().CreateCharge(tenant_id_, route_->kind));
  body_memory_.emplace(transport_memory_->CreateSibling());
  RETURN_IF_ERROR(transport_memory_->Resize(kHttpCallOverheadBytes, ChargePriority::kBuffer));
  return ReserveBodyCapacity(head.content_length.value_or(0));
}

absl::Status OpenAiCall::ReserveBodyCapacity(size_t num_bytes) {
  if (num_bytes <= body_.capacity()) return absl::OkStatus();
  const size_t new_capacity = std::max(num_bytes, 2 * body_.capacity());
  RETURN_IF_ERROR(body_memory_->Resize(body_.capacity() + new_capacity, ChargePriority::kBuffer));
  body_.reserve(new_capacity);
  body_memory_->ShrinkTo(body_.capacity());
  return absl::OkStatus();
}

void OpenAiCall::HandleBodyBytes(absl::string_view bytes) {
  if (!status_.ok() || has_empty_response_) return;
  if (const absl::Status status = ReserveBodyCapacity(body_.size() + bytes.size()); !status.ok()) {
    return FailCall(status);
  }
  body_.append(bytes.data(), bytes.size());
}

void OpenAiCall::HandleRequestError(const HttpError& error) {
  const bool has_stalled = error.status_code == 408;
  const bool is_oversized = error.status_code == 413 || error.status_code == 431;
  absl::Status status = is_oversized ? absl::ResourceExhaustedError(error.message)
                                     : absl::InvalidArgumentError(error.message);
  if (has_stalled) status = policy().MakeStallError(/*is_sending=*/true);
  FailCall(AttachHttpStatusCode(std::move(status), error.status_code), has_stalled);
}

void OpenAiCall::HandleRequestEnd() {
  if (!status_.ok() || has_empty_response_) return;
  if (const absl::Status status = EnqueueHandler(); !status.ok()) FailCall(status);
}

// --- Running the handler

absl::Status OpenAiCall::EnqueueHandler() {
  ASSIGN_OR_RETURN(lease_, policy().admission().AdmitCall(tenant_id_, route_->kind));
  body_memory_->ShrinkTo(0);
  RETURN_IF_ERROR(body_memory_->Resize(body_.capacity(), ChargePriority::kNewRequest));

  // Other threads never lock weak_call, so the call is always destroyed on the listener's thread.
  const std::weak_ptr<OpenAiCall> weak_call = weak_from_this();
  EventLoop& loop = dependencies_.loop;
  const auto abort_call = [&loop, weak_call](absl::Status status) {
    loop.PostCallback([weak_call, status = std::move(status)] {
      if (const auto call = weak_call.lock()) call->FailCall(status);
    });
  };
  auto task = std::make_unique<HandlerTask>(
      *std::move(body_memory_),
      CallContext{.tenant = tenant_id_,
                  .working_memory = transport_memory_->CreateSibling(),
                  .wake = wake_,
                  .abort = abort_call,
                  .request_id = request_id_,
                  .log_entry = log_entry_},
      std::move(path_suffix_), std::exchange(body_, {}));
  body_memory_.reset();

  dependencies_.task_pool.EnqueueTask(
      tenant_id_, [&loop, &service = dependencies_.service, handler = route_->handler, weak_call,
                   task = std::move(task)] mutable {
        if (weak_call.expired()) return;
        task->response = handler(service, task->path_suffix, task->body, task->context);
        loop.PostCallback([weak_call, task = std::move(task)] {
          if (const auto call = weak_call.lock()) call->FinishHandler(*task);
        });
      });
  return absl::OkStatus();
}

void OpenAiCall::FinishHandler(HandlerTask& task) {
  request_id_ = task.context.request_id;
  if (!task.response.ok()) return FailCall(task.response.status());
  if (!status_.ok()) return;
  response_ = *std::move(task.response);
  // An immediate response stays charged until the first poll charges it as a part.
  if (route_->kind == CallKind::kQuery)
    body_memory_.emplace(std::move(task.context.working_memory));
  wake_();
}

// --- Responding

std::optional<HttpResponsePart> OpenAiCall::PollResponse() {
  std::optional<HttpResponsePart> part;
  if (response_.responder != nullptr) part = PollResponder();
  if (!status_.ok()) return CreateErrorPart();
  return has_empty_response_ ? CreatePart("", Position::kLast) : std::move(part);
}

std::optional<HttpResponsePart> OpenAiCall::PollResponder() {
  transport_memory_->ShrinkTo(kHttpCallOverheadBytes);
  auto [message, final_status] = response_.responder->Poll();
  body_memory_.reset();
  if (!message && !final_status) return std::nullopt;

  std::string body = std::move(message).value_or("");
  absl::Status status = final_status.value_or(absl::OkStatus());
  if (status.ok() && std::ssize(body) > kSmallPartBytes) {
    status = transport_memory_->AddBytes(std::ssize(body), ChargePriority::kProgress);
  }
  if (!status.ok()) {
    FailCall(status);
    return std::nullopt;
  }
  if (!body.empty()) is_at_event_boundary_ = absl::EndsWith(body, "\n\n");
  if (!final_status) return CreatePart(std::move(body), Position::kNotLast);
  response_.responder.reset();
  lease_->ReleaseSlot();
  return CreatePart(std::move(body), Position::kLast);
}

HttpResponsePart OpenAiCall::CreateErrorPart() {
  std::string json = FormatOpenAiError(status_, policy().FormatErrorMessage(status_, request_id_));
  if (has_started_response_) {
    if (!response_.is_event_stream || !is_at_event_boundary_) {
      return {.position = Position::kTruncated};
    }
    return {.body = absl::StrCat("data: ", json, "\n\ndata: [DONE]\n\n")};
  }
  const int status_code = GetHttpStatusCode(status_);
  if (status_code == 401) response_headers_.emplace_back("WWW-Authenticate", "Bearer");
  if (status_code == 405) response_headers_.emplace_back("Allow", route_->method);
  response_.is_event_stream = false;
  HttpResponsePart part = CreatePart(std::move(json), Position::kLast);
  part.status_code = status_code;
  return part;
}

HttpResponsePart OpenAiCall::CreatePart(std::string body, Position position) {
  HttpResponsePart part = {.body = std::move(body), .position = position};
  if (std::exchange(has_started_response_, true)) return part;
  part.headers = std::move(response_headers_);
  if (response_.is_event_stream) {
    part.headers.emplace_back("Content-Type", "text/event-stream; charset=utf-8");
    part.headers.emplace_back("Cache-Control", "no-cache");
    part.headers.emplace_back("X-Accel-Buffering", "no");  // Disables nginx's response buffering.
  } else if (!part.body.empty()) {
    part.headers.emplace_back("Content-Type", "application/json");
  }
  if (!request_id_.empty())
    part.headers.emplace_back(kRequestIdHeader, EncodeRequestId(request_id_));
  return part;
}

// --- Ending

void OpenAiCall::HandleDisconnect(bool has_stalled) {
  FailCall(has_stalled ? policy().MakeStallError(/*is_sending=*/false) : absl::CancelledError(),
           has_stalled);
}

void OpenAiCall::FailCall(const absl::Status& status, bool has_stalled) {
  if (!status_.ok()) return;
  status_ = status;
  policy().RecordFailure(status, has_stalled, log_entry_.get());
  response_.responder.reset();
  std::string().swap(body_);
  body_memory_.reset();
  if (lease_ != nullptr) lease_->ReleaseSlot();
  wake_();
}

}  // namespace caravan
