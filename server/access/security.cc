#include "server/access/security.h"

#include <filesystem>
#include <system_error>
#include <vector>

#include "base/spdlog.h"
#include "base/status.h"
#include "server/access/api_keys.h"
#include "server/access/browser_policy.h"

namespace caravan {
namespace {

// Returns the entries of `keys_file`, if any.
absl::StatusOr<std::vector<ApiKeyEntry>> LoadPortCredentials(
    const std::optional<std::string>& keys_file, const std::optional<std::string>& client_ca_file,
    PortSecurity& security) {
  std::vector<ApiKeyEntry> entries;
  if (keys_file) {
    ASSIGN_OR_RETURN(entries, ReadApiKeyFile(*keys_file));
    security.api_keys = ApiKeyTable(security.port_name, entries);
  }
  if (client_ca_file) {
    ASSIGN_OR_RETURN(security.client_ca_pem, ReadCertificates(*client_ca_file));
  }
  return entries;
}

// Checks that one port's keys file contains no key of the other port.
absl::Status CheckKeysAreDisjoint(const std::vector<ApiKeyEntry>& entries,
                                  const ApiKeyTable& other_port_keys) {
  for (const ApiKeyEntry& entry : entries) {
    if (other_port_keys.FindTenant(entry.key) != nullptr) {
      return InvalidArgument(
          "a key is in both `api_keys_file` and `control_keys_file`, so that client could read "
          "every tenant's prompts");
    }
    if (other_port_keys.FindTenant(entry.tenant_name) != nullptr) {
      return InvalidArgument(
          "a tenant name in one of `api_keys_file` and `control_keys_file` is a key in the other; "
          "names are logged");
    }
  }
  return absl::OkStatus();
}

// With TLS, a peer that requires a client certificate gets the server's own.
absl::Status LoadPeerCredentials(SecurityConfig& config) {
  const SecurityOptions& options = config.options;
  if (options.kv_peer_key_file) {
    ASSIGN_OR_RETURN(const std::vector<ApiKeyEntry> entries,
                     ReadApiKeyFile(*options.kv_peer_key_file));
    config.kv_peer.api_key = entries.front().key;
  }
  if (!options.kv_peer_ca_file) return absl::OkStatus();
  ASSIGN_OR_RETURN(config.kv_peer.ca_certificates_pem, ReadCertificates(*options.kv_peer_ca_file));
  config.kv_peer.use_tls = true;
  config.kv_peer.tls_identity = config.control.tls_identity.value_or(TlsIdentity());
  return absl::OkStatus();
}

absl::StatusOr<SecurityConfig> ReadCredentialFiles(const SecurityOptions& options) {
  SecurityConfig config = {.options = options};
  if (options.tls_cert_file) {
    ASSIGN_OR_RETURN(config.client.tls_identity,
                     ReadTlsIdentity(*options.tls_cert_file, *options.tls_key_file));
    config.control.tls_identity = config.client.tls_identity;
  }
  ASSIGN_OR_RETURN(
      const std::vector<ApiKeyEntry> client_entries,
      LoadPortCredentials(options.api_keys_file, options.client_ca_file, config.client));
  ASSIGN_OR_RETURN(const std::vector<ApiKeyEntry> control_entries,
                   LoadPortCredentials(options.control_keys_file, options.control_client_ca_file,
                                       config.control));
  RETURN_IF_ERROR(CheckKeysAreDisjoint(client_entries, config.control.api_keys));
  RETURN_IF_ERROR(CheckKeysAreDisjoint(control_entries, config.client.api_keys));
  RETURN_IF_ERROR(LoadPeerCredentials(config));
  return config;
}

// `credential_options` names the options that enable authentication on this port.
absl::Status CheckNetworkExposure(const std::string& address, const PortSecurity& security,
                                  bool trusted_network, absl::string_view credential_options) {
  ASSIGN_OR_RETURN(const SocketAddress socket_address, ResolveListenAddress(address));
  if (socket_address.IsLoopback() || trusted_network) return absl::OkStatus();
  if (!security.RequiresAuthentication()) {
    return InvalidArgument(
        "%s is not a loopback address, but the %s port has no authentication; set %s, or "
        "`trusted_network`",
        address, security.port_name, credential_options);
  }
  if (!security.tls_identity) {
    spdlog::warn("Without `tls_cert_file`, API keys are sent to {} in plaintext", address);
  }
  return absl::OkStatus();
}

// ZeroMQ's sockets have no authentication, and their events contain every tenant's prompts.
absl::Status CheckKvEventExposure(const std::string& endpoint, const SecurityConfig& config) {
  if (endpoint.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string address, ConvertZmqEndpoint(endpoint));
  ASSIGN_OR_RETURN(const SocketAddress socket_address, ResolveListenAddress(address));
  if (config.options.trusted_network) return absl::OkStatus();
  const bool has_credentials =
      config.client.RequiresAuthentication() || config.control.RequiresAuthentication();
  if (socket_address.IsLoopback() && !has_credentials) return absl::OkStatus();
  return InvalidArgument(
      "%s %s, and its events contain prompts but require no key; restrict access to it, and set "
      "`trusted_network`",
      endpoint,
      has_credentials ? "would bypass the other ports' credentials" : "is not a loopback address");
}

}  // namespace

absl::StatusOr<SecurityConfig> LoadSecurityConfig(const SecurityOptions& options,
                                                  const ListenAddresses& listen) {
  ASSIGN_OR_RETURN(SecurityConfig config, ReadCredentialFiles(options));
  RETURN_IF_ERROR(CheckNetworkExposure(listen.client, config.client, options.trusted_network,
                                       "`api_keys_file` or `client_ca_file`"));
  RETURN_IF_ERROR(CheckNetworkExposure(listen.control, config.control, options.trusted_network,
                                       "`control_keys_file` or `control_client_ca_file`"));
  if (!listen.http.empty()) {
    RETURN_IF_ERROR(WithContext(
        "`listen.http`", CheckNetworkExposure(listen.http, config.client, options.trusted_network,
                                              "`api_keys_file` or `client_ca_file`")));
  }
  RETURN_IF_ERROR(
      WithContext("`listen.kv_events`", CheckKvEventExposure(listen.kv_events, config)));
  RETURN_IF_ERROR(WithContext("`listen.kv_events_replay`",
                              CheckKvEventExposure(listen.kv_events_replay, config)));
  RETURN_IF_ERROR(WithContext("`listen.kv_events_snapshot`",
                              CheckKvEventExposure(listen.kv_events_snapshot, config)));
  RETURN_IF_ERROR(ValidateBrowserOptions(options, listen.http));
  return config;
}

absl::StatusOr<SecurityConfig> ReloadSecurityConfig(const SecurityOptions& options) {
  for (const std::optional<std::string>& path :
       {options.api_keys_file, options.client_ca_file, options.control_keys_file,
        options.control_client_ca_file, options.tls_cert_file, options.tls_key_file,
        options.kv_peer_key_file, options.kv_peer_ca_file}) {
    // Opening a pipe would block until it has a writer.
    std::error_code error;
    if (path && std::filesystem::is_other(*path, error)) {
      return InvalidArgument("%s is a pipe or a device, which can be read only once", *path);
    }
  }
  return ReadCredentialFiles(options);
}

}  // namespace caravan
