#include "server/grpc/client_channel.h"

#include <utility>
#include <vector>

#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/client_interceptor.h"

namespace caravan {
namespace {

using InterceptorFactory = grpc::experimental::ClientInterceptorFactoryInterface;

// Adds the authorization header to every RPC. gRPC's call credentials cannot be used, because they
// require a TLS channel.
class ApiKeyInterceptorFactory final : public InterceptorFactory {
 public:
  explicit ApiKeyInterceptorFactory(const std::string& api_key)
      : header_value_("Bearer " + api_key) {}

  grpc::experimental::Interceptor* CreateClientInterceptor(
      grpc::experimental::ClientRpcInfo* rpc_info) override {
    rpc_info->client_context()->AddMetadata("authorization", header_value_);
    return nullptr;
  }

 private:
  const std::string header_value_;
};

}  // namespace

std::shared_ptr<grpc::Channel> CreateClientChannel(const std::string& address,
                                                   const ClientCredentials& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // http_proxy is often set for model downloads, and gRPC would apply it even to loopback RPCs.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // The default reconnect backoff grows to two minutes while a server restarts.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 200);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  std::vector<std::unique_ptr<InterceptorFactory>> interceptors;
  if (!credentials.api_key.empty()) {
    interceptors.push_back(std::make_unique<ApiKeyInterceptorFactory>(credentials.api_key));
  }
  const auto channel_credentials =
      credentials.use_tls ? grpc::SslCredentials({credentials.ca_certificates_pem,
                                                  credentials.tls_identity.private_key_pem,
                                                  credentials.tls_identity.certificate_chain_pem})
                          : grpc::InsecureChannelCredentials();
  return grpc::experimental::CreateCustomChannelWithInterceptors(
      address, channel_credentials, arguments, std::move(interceptors));
}

}  // namespace caravan
