#include "server/grpc/call_metadata.h"

#include "grpc/grpc_security_constants.h"
#include "server/transport/socket_info.h"

namespace caravan {
namespace {

absl::string_view FindAuthProperty(const grpc::ServerContext& context, const char* name) {
  const auto values = context.auth_context()->FindPropertyValues(name);
  return values.empty() ? "" : absl::string_view(values[0].data(), values[0].size());
}

}  // namespace

absl::string_view FindHeader(const grpc::ServerContext& context, const char* name) {
  const auto header = context.client_metadata().find(name);
  if (header == context.client_metadata().end()) return "";
  return {header->second.data(), header->second.size()};
}

absl::StatusOr<TenantIdentity> AuthenticateGrpcCall(const grpc::ServerContext& context,
                                                    CallKind kind, CallPolicy& policy) {
  // Health checks have their own tenant, so that they succeed when a worker's quota is exhausted.
  if (kind == CallKind::kHealthCheck) return TenantIdentity{.id = "health"};
  PeerCredentials credentials = {.authorization_header = FindHeader(context, "authorization")};
  if (policy.authenticator().requires_certificate()) {
    credentials.certificate_pem = FindAuthProperty(context, GRPC_X509_PEM_CERT_PROPERTY_NAME);
    credentials.intermediates_pem =
        FindAuthProperty(context, GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME);
  }
  absl::StatusOr<TenantIdentity> tenant = policy.authenticator().AuthenticateTenant(credentials);
  if (tenant.ok() && !tenant->id.empty()) {
    policy.connection_limiter().AssignTenant(ConvertPeerUri(context.peer()), tenant->id);
  }
  return tenant;
}

}  // namespace caravan
