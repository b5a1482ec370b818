#pragma once

#include <string>

#include "server/access/tls_files.h"

namespace caravan {

// How a client authenticates itself and verifies the server.
struct ClientCredentials {
  std::string api_key;  // Empty to send none.
  bool use_tls = false;
  std::string ca_certificates_pem;  // Empty for the system's trust store.
  TlsIdentity tls_identity;         // Empty to present no client certificate.
};

}  // namespace caravan
