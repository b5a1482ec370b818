#pragma once

#include "absl/status/statusor.h"
#include "grpcpp/server_context.h"
#include "server/transport/call_policy.h"

namespace caravan {

// Returns an empty view if the call has no such header.
absl::string_view FindHeader(const grpc::ServerContext& context, const char* name);

// Returns the tenant of the call's credentials, and assigns its connection to that tenant.
absl::StatusOr<TenantIdentity> AuthenticateGrpcCall(const grpc::ServerContext& context,
                                                    CallKind kind, CallPolicy& policy);

}  // namespace caravan
