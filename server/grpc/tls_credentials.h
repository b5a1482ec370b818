#pragma once

#include <memory>

#include "grpcpp/security/server_credentials.h"
#include "server/access/authentication.h"

namespace caravan {

// Returns plaintext credentials if the port has no TLS identity. Otherwise each handshake uses the
// certificate and the CAs that `authenticator` has at that time. `authenticator` must outlive the
// gRPC server.
std::shared_ptr<grpc::ServerCredentials> CreateServerCredentials(
    const Authenticator& authenticator);

}  // namespace caravan
