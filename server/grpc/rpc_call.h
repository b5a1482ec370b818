#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/alarm.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/async_stream.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/access/tenant_identity.h"
#include "server/engine/request_log.h"
#include "server/grpc/rpc_loop.h"
#include "server/grpc/rpc_service.h"

namespace caravan {

// The state machine of one call: OnHeaders, OnMessage, StartResponder, and then PollResponder and
// WriteResponse until the final status. These steps run one at a time; OnDone, CheckDeadline and
// the callbacks of the responder and the upload meter run concurrently with the steps. Each pending
// gRPC operation owns a reference to the call.
class RpcCall : public std::enable_shared_from_this<RpcCall> {
 public:
  // Requests the next call of `method` from gRPC. OnHeaders repeats this until shutdown.
  static void AcceptNextCall(const RpcMethod& method);

  explicit RpcCall(const RpcMethod& method);
  ~RpcCall();

 private:
  enum class PendingOperation { kNone, kRead, kWrite };

  CallPolicy& policy() const { return loop_.policy(); }

  void OnHeaders();
  void StartRequestLog();
  absl::Status ChargeOverhead();
  void OnUploadProgress(int64_t num_bytes, bool is_oversized);
  void OnMessage(bool has_message);
  absl::Status AdmitMessage(bool has_message);
  absl::Status ApplyRequestIdField();

  void StartResponder();
  absl::StatusOr<std::unique_ptr<MessageResponder>> CreateResponder(CallContext& call);
  void SchedulePoll();
  void PollResponder();
  absl::Status RecheckCredentials();
  // Returns the responder if a wake-up is pending. Otherwise returns null and stops polling.
  std::shared_ptr<MessageResponder> ConsumePendingWake();

  void WriteResponse(MessageResponder::PollResult result);
  absl::StatusOr<grpc::ByteBuffer> SerializeMessage(const google::protobuf::Message& message);
  void FinishWithError(const absl::Status& status);
  void CancelWithStatus(const grpc::Status& status);
  void OnWriteComplete();
  void AddRequestIdHeader();

  // Returns the status of an earlier AbortCall, if any.
  absl::Status BeginOperation(PendingOperation operation);
  void AbortCall(absl::Status status);
  void CheckDeadline();
  // Releases the quota slot and the responder, and records `status` unless the call already failed.
  void EndCall(const absl::Status& status, bool has_stalled = false);
  void OnDone();

  // The tag keeps the call alive, and runs a non-null `continuation`. A failed operation needs
  // no handling of its own, since OnDone follows it.
  void* CreateTag(void (RpcCall::*continuation)() = nullptr);
  // Returns a callback that does nothing once the call is destroyed.
  template <typename... Args>
  std::function<void(Args...)> MakeWeakCallback(void (RpcCall::*function)(Args...));

  const RpcMethod& method_;
  RpcLoop& loop_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_;
  grpc::Alarm poll_alarm_;

  // Accessed only by the steps.
  std::optional<TenantIdentity> tenant_;  // Unset if authentication failed.
  int64_t overhead_bytes_ = 0;            // gRPC's state and the call's headers.
  std::optional<UploadMeter::Upload> upload_;
  grpc::ByteBuffer read_buffer_;
  std::string serialized_request_;
  bool has_sent_headers_ = false;

  absl::Mutex mutex_;
  // Covers overhead_bytes_ and the serialized message that is being read, queued or written.
  std::optional<MemoryCharge> transport_memory_ ABSL_GUARDED_BY(mutex_);
  std::string request_id_ ABSL_GUARDED_BY(mutex_);  // Empty unless the call is a generation.
  std::shared_ptr<RequestLogEntry> log_entry_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<QuotaLease> lease_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<MessageResponder> responder_ ABSL_GUARDED_BY(mutex_);
  grpc::Alarm deadline_alarm_ ABSL_GUARDED_BY(mutex_);
  PendingOperation pending_operation_ ABSL_GUARDED_BY(mutex_) = PendingOperation::kNone;
  absl::Time operation_deadline_ ABSL_GUARDED_BY(mutex_);
  absl::Status abort_status_ ABSL_GUARDED_BY(mutex_);
  bool is_poll_scheduled_ ABSL_GUARDED_BY(mutex_) = true;  // PollResponder is running or will run.
  bool is_wake_pending_ ABSL_GUARDED_BY(mutex_) = true;
  bool has_failed_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_done_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace caravan
