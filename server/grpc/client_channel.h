#pragma once

#include <memory>
#include <string>

#include "grpcpp/channel.h"
#include "server/access/client_credentials.h"

namespace caravan {

// Returns a channel to one port of a Caravan server. It connects on first use.
std::shared_ptr<grpc::Channel> CreateClientChannel(const std::string& address,
                                                   const ClientCredentials& credentials);

}  // namespace caravan
