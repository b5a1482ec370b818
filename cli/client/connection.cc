#include "cli/client/connection.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "server/grpc/client_channel.h"

namespace caravan {
namespace {

constexpr absl::Duration kUnaryRpcTimeout = absl::Minutes(1);

}  // namespace

gpr_timespec MakeRpcDeadline(absl::Duration timeout) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(timeout), GPR_TIMESPAN));
}

ClientConnection::ClientConnection(std::string address, const ClientCredentials& credentials)
    : address_(std::move(address)), channel_(CreateClientChannel(address_, credentials)) {}

absl::Status ClientConnection::ConvertStatus(const grpc::Status& status) const {
  if (status.error_code() == grpc::UNAVAILABLE) {
    return absl::UnavailableError(
        absl::StrFormat("no Caravan server is available at %s; start one with `caravan serve`, or "
                        "check --address and the --tls flags (%s)",
                        address_, status.error_message()));
  }
  if (status.error_code() == grpc::UNAUTHENTICATED) {
    return absl::UnauthenticatedError(
        absl::StrFormat("%s: %s; set the API key with --api-key-file or CARAVAN_API_KEY", address_,
                        status.error_message()));
  }
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  if (!status.error_message().empty()) return {code, status.error_message()};
  return {code, absl::StrFormat("%s returned %s", address_, absl::StatusCodeToString(code))};
}

absl::Status ClientConnection::ConvertSubscriptionStatus(const grpc::Status& status) const {
  // At shutdown, a server cancels the streams that still have unread messages.
  const bool is_disconnected = status.ok() || status.error_code() == grpc::UNAVAILABLE ||
                               status.error_code() == grpc::CANCELLED;
  if (!is_disconnected) return ConvertStatus(status);
  return absl::UnavailableError(
      absl::StrFormat("lost the connection to %s (%s)", address_, status.error_message()));
}

absl::StatusOr<v1::GetModelInfoResponse> ClientConnection::GetModelInfo() const {
  grpc::ClientContext context;
  context.set_deadline(MakeRpcDeadline(kUnaryRpcTimeout));
  v1::GetModelInfoResponse model_info;
  RETURN_IF_ERROR(ConvertStatus(inference_stub_->GetModelInfo(&context, {}, &model_info)));
  return model_info;
}

absl::StatusOr<v1::GetServerStateResponse> ClientConnection::GetServerState(
    bool omit_requests) const {
  grpc::ClientContext context;
  context.set_deadline(MakeRpcDeadline(kUnaryRpcTimeout));
  v1::GetServerStateRequest request;
  request.set_omit_requests(omit_requests);
  v1::GetServerStateResponse state;
  const grpc::Status status = control_stub_->GetServerState(&context, request, &state);
  if (status.error_code() == grpc::UNIMPLEMENTED) {
    return InvalidArgument(
        "%s is not a control port; set --address to the server's --control-listen address",
        address_);
  }
  if (status.error_code() == grpc::UNAVAILABLE) {
    return absl::UnavailableError(absl::StrCat(
        ConvertStatus(status).message(),
        ". If a server's client port requires credentials, its control port stays closed without "
        "--control-keys-file, --control-client-ca or --trusted-network"));
  }
  RETURN_IF_ERROR(ConvertStatus(status));
  return state;
}

}  // namespace caravan
