#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/grpc/rpc_loop.h"
#include "server/grpc/rpc_service.h"
#include "server/transport/acceptor.h"
#include "server/transport/call_policy.h"

namespace caravan {

// One gRPC listener with its own threads, and the health and reflection services.
class GrpcPort {
 public:
  // `policy` must outlive the port.
  explicit GrpcPort(CallPolicy& policy) : policy_(policy) {}

  // Waits up to 1 s for open calls to send their status. No Waker may run once destruction starts.
  ~GrpcPort();

  // Returns the bound address. The services must outlive the port.
  absl::StatusOr<std::string> Listen(const std::string& address,
                                     const std::vector<RpcService*>& services);

  // Permanently rejects generation calls and fails health checks.
  void StopAdmitting();

 private:
  CallPolicy& policy_;
  Acceptor acceptor_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> connection_handler_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<RpcLoop> loop_;  // Destroyed first, since the calls that it drains use server_.
};

}  // namespace caravan
