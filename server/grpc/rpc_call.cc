#include "server/grpc/rpc_call.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "grpc/grpc.h"
#include "server/api/wire_format.h"
#include "server/engine/request_id.h"
#include "server/grpc/call_metadata.h"
#include "server/limits.h"

namespace caravan {
namespace {

// gRPC's state for one call, this class, and a small message in either direction.
constexpr int64_t kCallOverheadBytes = 24 << 10;
constexpr int64_t kSmallMessageBytes = 4 << 10;

// A rejected call may have no charge, and stays in memory while its client does not read its
// socket.
constexpr int kMaxUnsentErrors = 1024;

// A client cancels a call at its own deadline, which precedes the server's by the network delay.
constexpr std::chrono::milliseconds kDeadlineTolerance(50);

gpr_timespec GetAlarmTime(absl::Duration delay) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(absl::ToInt64Microseconds(delay), GPR_TIMESPAN));
}

// Copies the message, since each slice keeps a larger read buffer alive.
std::string DrainBuffer(grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  std::string contents;
  if (!buffer.Dump(&slices).ok()) return contents;
  contents.reserve(buffer.Length());
  for (const grpc::Slice& slice : slices) contents.append(slice.begin(), slice.end());
  buffer.Clear();
  return contents;
}

grpc::Status ToGrpcError(const absl::Status& status, absl::string_view request_id,
                         const CallPolicy& policy) {
  return {static_cast<grpc::StatusCode>(status.code()),
          policy.FormatErrorMessage(status, request_id)};
}

}  // namespace

void RpcCall::AcceptNextCall(const RpcMethod& method) {
  const auto call = std::make_shared<RpcCall>(method);
  void* const done_tag = call->CreateTag(&RpcCall::OnDone);
  call->context_.AsyncNotifyWhenDone(done_tag);
  grpc::ServerCompletionQueue* const queue = call->loop_.queue();
  method.service.RequestAsyncBidiStreaming(method.index, &call->context_, &call->stream_, queue,
                                           queue, RpcLoop::CreateTag([call, done_tag](bool ok) {
                                             if (ok) return call->OnHeaders();
                                             RpcLoop::DeleteTag(done_tag);
                                           }));
}

RpcCall::RpcCall(const RpcMethod& method)
    : method_(method), loop_(method.service.loop()), stream_(&context_) {
  loop_.AdjustCallCount(1);
}

RpcCall::~RpcCall() { loop_.AdjustCallCount(-1); }

void* RpcCall::CreateTag(void (RpcCall::*continuation)()) {
  return RpcLoop::CreateTag([call = shared_from_this(), continuation](bool /*ok*/) {
    if (continuation != nullptr) ((*call).*continuation)();
  });
}

template <typename... Args>
std::function<void(Args...)> RpcCall::MakeWeakCallback(void (RpcCall::*function)(Args...)) {
  return [weak_call = weak_from_this(), function](Args... args) {
    if (const auto call = weak_call.lock()) ((*call).*function)(std::move(args)...);
  };
}

// --- Receiving the request

void RpcCall::OnHeaders() {
  AcceptNextCall(method_);
  CheckDeadline();
  absl::StatusOr<TenantIdentity> tenant = AuthenticateGrpcCall(context_, method_.kind, policy());
  if (tenant.ok()) tenant_ = *tenant;
  if (method_.kind == CallKind::kGeneration) StartRequestLog();
  if (const absl::Status status = tenant.ok() ? ChargeOverhead() : tenant.status(); !status.ok()) {
    return FinishWithError(status);
  }
  BeginOperation(PendingOperation::kRead).IgnoreError();  // Nothing can have aborted the call yet.
  upload_.emplace(loop_.upload_meter(), context_.peer(),
                  MakeWeakCallback(&RpcCall::OnUploadProgress));
  stream_.Read(&read_buffer_,
               RpcLoop::CreateTag([call = shared_from_this()](bool ok) { call->OnMessage(ok); }));
}

// An unauthenticated call gets a request id, but no log entry.
void RpcCall::StartRequestLog() {
  const absl::string_view header = FindHeader(context_, kRequestIdHeader);
  const bool is_header_valid = !header.empty() && ValidateRequestId(kRequestIdHeader, header).ok();
  const absl::MutexLock lock(&mutex_);
  request_id_ = is_header_valid ? std::string(header) : GenerateRequestId();
  if (!tenant_ || is_done_) return;
  log_entry_ = std::make_shared<RequestLogEntry>(*tenant_, method_.path, request_id_);
}

absl::Status RpcCall::ChargeOverhead() {
  overhead_bytes_ = kCallOverheadBytes;
  for (const auto& [name, value] : context_.client_metadata()) {
    overhead_bytes_ += name.size() + value.size();
  }
  const absl::MutexLock lock(&mutex_);
  transport_memory_.emplace(policy().CreateCharge(tenant_->id, method_.kind));
  return transport_memory_->Resize(overhead_bytes_, ChargePriority::kBuffer);
}

void RpcCall::OnUploadProgress(int64_t num_bytes, bool is_oversized) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (pending_operation_ != PendingOperation::kRead) return;
  absl::Status status =
      is_oversized
          ? absl::ResourceExhaustedError(absl::StrFormat(
                "the request message is larger than max size of %d bytes: received about %d bytes",
                kMaxMessageBytes, num_bytes))
          : transport_memory_->Resize(overhead_bytes_ + num_bytes, ChargePriority::kBuffer);
  lock.Release();
  if (!status.ok()) AbortCall(std::move(status));
}

void RpcCall::OnMessage(bool has_message) {
  if (has_message) {
    serialized_request_ = DrainBuffer(read_buffer_);
    upload_->set_message_bytes(std::ssize(serialized_request_));
  }
  upload_.reset();
  if (const absl::Status status = AdmitMessage(has_message); !status.ok()) {
    return FinishWithError(status);
  }
  loop_.task_pool().EnqueueTask(tenant_->id,
                                [call = shared_from_this()] { call->StartResponder(); });
}

absl::Status RpcCall::AdmitMessage(bool has_message) {
  const absl::Status abort_status = BeginOperation(PendingOperation::kNone);
  if (method_.kind == CallKind::kGeneration) RETURN_IF_ERROR(ApplyRequestIdField());
  RETURN_IF_ERROR(abort_status);
  // If gRPC rejected the message or the client cancelled the call, this status is not sent.
  if (!has_message) return absl::CancelledError("the call has no request message");

  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(lease_, policy().admission().AdmitCall(tenant_->id, method_.kind));
  transport_memory_->ShrinkTo(0);
  return transport_memory_->Resize(overhead_bytes_ + std::ssize(serialized_request_),
                                   ChargePriority::kNewRequest);
}

// The request's field takes precedence over the header.
absl::Status RpcCall::ApplyRequestIdField() {
  const google::protobuf::FieldDescriptor& field =
      *method_.request_prototype.GetDescriptor()->FindFieldByName("request_id");
  const absl::string_view request_id = FindStringField(field.number(), serialized_request_);
  if (request_id.empty()) {
    return ValidateRequestId(kRequestIdHeader, FindHeader(context_, kRequestIdHeader));
  }
  RETURN_IF_ERROR(ValidateRequestId(field.name(), request_id));
  const absl::MutexLock lock(&mutex_);
  request_id_ = std::string(request_id);
  if (log_entry_ != nullptr) log_entry_->SetRequestId(request_id_);
  return absl::OkStatus();
}

// --- Responding

void RpcCall::StartResponder() {
  CallContext call = {.tenant = tenant_->id,
                      .working_memory = policy().CreateCharge(tenant_->id, method_.kind),
                      .wake = MakeWeakCallback(&RpcCall::SchedulePoll),
                      .abort = MakeWeakCallback(&RpcCall::AbortCall)};
  {
    const absl::MutexLock lock(&mutex_);
    if (is_done_) return;
    call.request_id = request_id_;
    call.log_entry = log_entry_;
  }
  absl::StatusOr<std::unique_ptr<MessageResponder>> responder = CreateResponder(call);
  if (!responder.ok()) return FinishWithError(responder.status());
  {
    const absl::MutexLock lock(&mutex_);
    if (is_done_) return;
    transport_memory_->ShrinkTo(overhead_bytes_);
    responder_ = *std::move(responder);
  }
  if (method_.kind != CallKind::kSubscription) return PollResponder();
  // An up-to-date subscriber gets no message yet, so the headers confirm its subscription.
  has_sent_headers_ = true;
  stream_.SendInitialMetadata(CreateTag(&RpcCall::PollResponder));
}

absl::StatusOr<std::unique_ptr<MessageResponder>> RpcCall::CreateResponder(CallContext& call) {
  const std::string request_bytes = std::exchange(serialized_request_, {});
  const google::protobuf::Descriptor& descriptor = *method_.request_prototype.GetDescriptor();
  ASSIGN_OR_RETURN(const int64_t parsed_bytes, EstimateParsedBytes(descriptor, request_bytes));
  // The handler's translation of the message is at most as large as the message.
  RETURN_IF_ERROR(call.working_memory.Resize(2 * parsed_bytes, ChargePriority::kNewRequest));
  const std::unique_ptr<google::protobuf::Message> request(method_.request_prototype.New());
  if (!request->ParseFromString(request_bytes)) {
    return InvalidArgument("the request is not a valid %s message", descriptor.full_name());
  }
  return method_.create_responder(*request, call);
}

void RpcCall::SchedulePoll() {
  const absl::MutexLock lock(&mutex_);
  is_wake_pending_ = true;
  if (is_done_ || std::exchange(is_poll_scheduled_, true)) return;
  poll_alarm_.Set(loop_.queue(), gpr_inf_past(GPR_CLOCK_MONOTONIC),
                  CreateTag(&RpcCall::PollResponder));
}

void RpcCall::PollResponder() {
  while (const std::shared_ptr<MessageResponder> responder = ConsumePendingWake()) {
    if (method_.kind == CallKind::kSubscription) {
      if (const absl::Status status = RecheckCredentials(); !status.ok())
        return FinishWithError(status);
    }
    MessageResponder::PollResult result = responder->Poll();
    if (result.message || result.final_status) return WriteResponse(std::move(result));
  }
}

// A subscription never completes, so it must end when a reload revokes its credentials.
absl::Status RpcCall::RecheckCredentials() {
  ASSIGN_OR_RETURN(const TenantIdentity tenant,
                   AuthenticateGrpcCall(context_, method_.kind, policy()));
  if (tenant.id == tenant_->id) return absl::OkStatus();
  return absl::UnauthenticatedError("the call's credentials now belong to another tenant");
}

std::shared_ptr<MessageResponder> RpcCall::ConsumePendingWake() {
  const absl::MutexLock lock(&mutex_);
  is_poll_scheduled_ = std::exchange(is_wake_pending_, false);
  return is_poll_scheduled_ ? responder_ : nullptr;
}

void RpcCall::WriteResponse(MessageResponder::PollResult result) {
  if (result.final_status && !result.final_status->ok()) {
    return FinishWithError(*result.final_status);
  }
  const absl::StatusOr<grpc::ByteBuffer> buffer = SerializeMessage(**result.message);
  result.message.reset();
  const absl::Status status =
      buffer.ok() ? BeginOperation(PendingOperation::kWrite) : buffer.status();
  if (!status.ok()) return FinishWithError(status);
  AddRequestIdHeader();
  if (result.final_status) {
    EndCall(absl::OkStatus());
    return stream_.WriteAndFinish(*buffer, {}, grpc::Status::OK, CreateTag());
  }
  SchedulePoll();  // The responder may have more messages.
  stream_.Write(*buffer, CreateTag(&RpcCall::OnWriteComplete));
}

absl::StatusOr<grpc::ByteBuffer> RpcCall::SerializeMessage(
    const google::protobuf::Message& message) {
  const int64_t num_bytes = message.ByteSizeLong();
  if (num_bytes > kSmallMessageBytes) {
    const absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(
        transport_memory_->Resize(overhead_bytes_ + num_bytes, ChargePriority::kProgress));
  }
  grpc_slice contents = grpc_slice_malloc(num_bytes);
  message.SerializeWithCachedSizesToArray(GRPC_SLICE_START_PTR(contents));
  const grpc::Slice slice(contents, grpc::Slice::STEAL_REF);
  return grpc::ByteBuffer(&slice, 1);
}

void RpcCall::OnWriteComplete() {
  {
    const absl::MutexLock lock(&mutex_);
    pending_operation_ = PendingOperation::kNone;
    transport_memory_->ShrinkTo(overhead_bytes_);
  }
  PollResponder();
}

void RpcCall::AddRequestIdHeader() {
  if (std::exchange(has_sent_headers_, true)) return;
  const absl::MutexLock lock(&mutex_);
  if (request_id_.empty()) return;
  context_.AddInitialMetadata(kRequestIdHeader, EncodeRequestId(request_id_));
}

// --- Ending

// Sends request_id_ as a trailer, because a client does not retry a call after receiving headers.
void RpcCall::FinishWithError(const absl::Status& status) {
  std::string().swap(serialized_request_);
  BeginOperation(PendingOperation::kWrite).IgnoreError();
  EndCall(status);
  absl::ReleasableMutexLock lock(&mutex_);
  if (transport_memory_) transport_memory_->ShrinkTo(overhead_bytes_);
  if (!request_id_.empty()) {
    context_.AddTrailingMetadata(kRequestIdHeader, EncodeRequestId(request_id_));
  }
  const grpc::Status grpc_status = ToGrpcError(status, request_id_, policy());
  lock.Release();
  if (loop_.num_unsent_errors() >= kMaxUnsentErrors) return CancelWithStatus(grpc_status);
  ++loop_.num_unsent_errors();
  stream_.Finish(grpc_status, RpcLoop::CreateTag([call = shared_from_this()](bool /*ok*/) {
                   --call->loop_.num_unsent_errors();
                 }));
}

absl::Status RpcCall::BeginOperation(PendingOperation operation) {
  const absl::Duration timeout =
      operation == PendingOperation::kRead ? policy().upload_timeout() : policy().stall_timeout();
  const absl::MutexLock lock(&mutex_);
  pending_operation_ = operation;
  operation_deadline_ = GetMonotonicTime() + timeout;
  return abort_status_;
}

// If an operation is pending, CheckDeadline cancels the call. Otherwise the call's next step fails
// with `status`.
void RpcCall::AbortCall(absl::Status status) {
  {
    const absl::MutexLock lock(&mutex_);
    abort_status_.Update(std::move(status));
    if (pending_operation_ != PendingOperation::kNone) deadline_alarm_.Cancel();
  }
  SchedulePoll();
}

// Cancels the call if its pending operation has timed out or been aborted, and otherwise schedules
// the next check.
void RpcCall::CheckDeadline() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (is_done_) return;
  const bool is_pending = pending_operation_ != PendingOperation::kNone;
  const absl::Duration remaining_time =
      is_pending ? operation_deadline_ - GetMonotonicTime() : absl::InfiniteDuration();
  const bool has_stalled = remaining_time <= absl::ZeroDuration();
  if (!has_stalled && (!is_pending || abort_status_.ok())) {
    return deadline_alarm_.Set(loop_.queue(),
                               GetAlarmTime(std::min(remaining_time, policy().stall_timeout())),
                               CreateTag(&RpcCall::CheckDeadline));
  }
  const absl::Status status =
      has_stalled ? policy().MakeStallError(pending_operation_ == PendingOperation::kRead)
                  : abort_status_;
  const grpc::Status grpc_status = ToGrpcError(status, request_id_, policy());
  lock.Release();
  EndCall(status, has_stalled);
  CancelWithStatus(grpc_status);
}

// Unlike Finish, this waits for neither a pending operation nor the socket, and sends no trailers.
void RpcCall::CancelWithStatus(const grpc::Status& status) {
  grpc_call_cancel_with_status(context_.c_call(),
                               static_cast<grpc_status_code>(status.error_code()),
                               status.error_message().c_str(), /*reserved=*/nullptr);
}

void RpcCall::EndCall(const absl::Status& status, bool has_stalled) {
  std::shared_ptr<MessageResponder> responder;  // Destroyed outside the lock.
  const absl::MutexLock lock(&mutex_);
  responder.swap(responder_);
  if (lease_ != nullptr) lease_->ReleaseSlot();
  if (status.ok() || std::exchange(has_failed_, true)) return;
  policy().RecordFailure(status, has_stalled, log_entry_.get());
}

void RpcCall::OnDone() {
  std::shared_ptr<RequestLogEntry> log_entry;  // Destroyed outside the lock.
  {
    const absl::MutexLock lock(&mutex_);
    is_done_ = true;
    deadline_alarm_.Cancel();
  }
  if (context_.IsCancelled()) {
    const bool has_expired =
        context_.deadline() - kDeadlineTolerance < std::chrono::system_clock::now();
    EndCall(has_expired ? absl::DeadlineExceededError("") : absl::CancelledError());
  }
  const absl::MutexLock lock(&mutex_);
  log_entry.swap(log_entry_);
}

}  // namespace caravan
