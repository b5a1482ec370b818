#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/access/address.h"
#include "server/access/api_key_table.h"
#include "server/access/client_credentials.h"
#include "server/access/tls_files.h"

namespace caravan {

// The paths of the credential files, and the exceptions to the default access rules.
struct SecurityOptions {
  std::optional<std::string> api_keys_file;
  std::optional<std::string> client_ca_file;
  std::optional<std::string> control_keys_file;
  std::optional<std::string> control_client_ca_file;
  std::optional<std::string> tls_cert_file;
  std::optional<std::string> tls_key_file;  // Required if tls_cert_file is set.
  std::optional<std::string> kv_peer_key_file;
  std::optional<std::string> kv_peer_ca_file;
  // Allows a port without authentication on a non-loopback address, and a control port without
  // authentication beside a client port that has it.
  bool trusted_network = false;
  // The origins whose web pages may call the HTTP port, such as "http://localhost:3000".
  std::vector<std::string> http_allowed_origins;
  // The names, besides localhost and IP addresses, that the Host header of a request may have.
  std::vector<std::string> http_allowed_hosts;
};

// The credentials that one port presents and accepts.
struct PortSecurity {
  bool RequiresAuthentication() const { return !api_keys.empty() || !client_ca_pem.empty(); }

  std::string port_name;  // Prefixes tenant ids, so that ports share none.
  ApiKeyTable api_keys;
  std::optional<TlsIdentity> tls_identity;
  std::string client_ca_pem;  // If not empty, clients need a certificate from one of these CAs.
};

struct SecurityConfig {
  // False if the control port would let any local process bypass the client port's credentials.
  bool AllowsControlPort() const {
    return !client.RequiresAuthentication() || control.RequiresAuthentication() ||
           options.trusted_network;
  }

  SecurityOptions options;  // The files that the two ports were loaded from.
  PortSecurity client = {.port_name = "client"};
  PortSecurity control = {.port_name = "control"};
  ClientCredentials kv_peer;  // For the control ports of peers.
};

// Reads the credential files. Rejects a non-loopback port that requires no authentication, unless
// `options.trusted_network` is set.
absl::StatusOr<SecurityConfig> LoadSecurityConfig(const SecurityOptions& options,
                                                  const ListenAddresses& listen);

// Reads the credential files again. A file without credentials is an error, so a reload never
// changes which kinds of credential a port requires.
absl::StatusOr<SecurityConfig> ReloadSecurityConfig(const SecurityOptions& options);

}  // namespace caravan
