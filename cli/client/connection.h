#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "caravan/v1/control.grpc.pb.h"
#include "caravan/v1/inference.grpc.pb.h"
#include "grpcpp/channel.h"
#include "server/access/client_credentials.h"

namespace caravan {

// Returns a deadline on the monotonic clock, for ClientContext::set_deadline.
gpr_timespec MakeRpcDeadline(absl::Duration timeout);

// A gRPC channel to one port of a Caravan server. It connects on first use. Thread-safe.
class ClientConnection {
 public:
  explicit ClientConnection(std::string address, const ClientCredentials& credentials = {});

  v1::Inference::Stub& inference_stub() const { return *inference_stub_; }
  v1::Control::Stub& control_stub() const { return *control_stub_; }

  // Converts the status of an RPC. UNAVAILABLE and UNAUTHENTICATED get a hint that names the flags
  // to check.
  absl::Status ConvertStatus(const grpc::Status& status) const;

  // Converts the final status of a subscription, a streaming RPC that never completes normally.
  // Never returns OK.
  absl::Status ConvertSubscriptionStatus(const grpc::Status& status) const;

  absl::StatusOr<v1::GetModelInfoResponse> GetModelInfo() const;
  absl::StatusOr<v1::GetServerStateResponse> GetServerState(bool omit_requests) const;

 private:
  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::Inference::Stub> inference_stub_ = v1::Inference::NewStub(channel_);
  std::unique_ptr<v1::Control::Stub> control_stub_ = v1::Control::NewStub(channel_);
};

}  // namespace caravan
