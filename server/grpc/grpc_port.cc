#include "server/grpc/grpc_port.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/resource_quota.h"
#include "server/grpc/tls_credentials.h"
#include "server/limits.h"

namespace caravan {
namespace {

// Bounds the reflection service, which uses one thread per call and requires no API key.
constexpr int kMaxGrpcThreads = 32;

// For connections, and for data that arrives before it is charged to a tenant.
constexpr int64_t kTransportMarginBytes = int64_t{256} << 20;

// Bounds the request data that a stream may send before the server reads it.
constexpr int kStreamWindowBytes = 256 << 10;

constexpr double kMinPingIntervalSeconds = 1;

void ConfigureTransport(const CallPolicy& policy, grpc::ServerBuilder& builder) {
  const ServerOptions& options = policy.options();
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // gRPC applies kMaxMessageBytes to a compressed message only after decompression.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  }
  // gRPC enforces its resource quota by cancelling any tenant's streams, so the quota is higher
  // than max_total_open_bytes. Only calls to gRPC's own services can reach the quota.
  builder.SetResourceQuota(
      grpc::ResourceQuota()
          .SetMaxThreads(kMaxGrpcThreads)
          .Resize(*options.quota.max_total_open_bytes + kTransportMarginBytes));
  builder.AddChannelArgument(
      GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS,
      static_cast<int>(absl::ToInt64Milliseconds(CallPolicy::kHandshakeTimeout)));
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kStreamWindowBytes);

  // Zero allows clients to ping at any rate. By default gRPC closes their connections.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  // The kernel of a suspended client still accepts data, so only a ping timeout detects it.
  const double ping_interval_seconds =
      std::max(options.stall_timeout_seconds / 2, kMinPingIntervalSeconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS,
                             static_cast<int>(1000 * ping_interval_seconds));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                             static_cast<int>(absl::ToInt64Milliseconds(policy.peer_timeout())));
}

}  // namespace

absl::StatusOr<std::string> GrpcPort::Listen(const std::string& address,
                                             const std::vector<RpcService*>& services) {
  ASSIGN_OR_RETURN(std::string bound_address, acceptor_.Listen(address));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::health::v1::HealthCheckRequest::descriptor();  // Links health.proto for reflection.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  connection_handler_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      CreateServerCredentials(policy_.authenticator()));
  ConfigureTransport(policy_, builder);
  for (RpcService* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  server_ = builder.BuildAndStart();
  loop_.emplace(policy_, std::move(queue));
  if (server_ == nullptr) return absl::InternalError("gRPC cannot start on " + address);
  for (RpcService* service : services) {
    service->AcceptCalls(*loop_);
    server_->GetHealthCheckService()->SetServingStatus(service->name(), true);
  }
  acceptor_.Start(policy_.max_fd_fraction(), [this](int listener_fd, int connection_fd) {
    policy_.RegisterConnection(connection_fd);
    loop_->upload_meter().AddConnection(connection_fd);
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters = {
        .listener_fd = listener_fd, .fd = connection_fd};
    connection_handler_->HandleNewConnection(&parameters);
  });
  return bound_address;
}

GrpcPort::~GrpcPort() {
  if (server_ == nullptr) return;
  acceptor_.Stop();
  server_->Shutdown(
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_seconds(1, GPR_TIMESPAN)));
}

void GrpcPort::StopAdmitting() {
  policy_.admission().StopAdmitting();
  if (server_ != nullptr) server_->GetHealthCheckService()->Shutdown();
}

}  // namespace caravan
