#pragma once

// gRPC reports an invalid PEM file as a failure to listen or to connect, so these functions
// validate the files first.

#include <openssl/types.h>

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace caravan {

struct TlsIdentity {
  bool operator==(const TlsIdentity&) const = default;

  std::string certificate_chain_pem;
  std::string private_key_pem;
};

// Returns the file's PEM text, which has at least one certificate and no corrupt certificate.
absl::StatusOr<std::string> ReadCertificates(const std::filesystem::path& path);

// The private key must match the first certificate, and OpenSSL must accept both for TLS.
absl::StatusOr<TlsIdentity> ReadTlsIdentity(const std::filesystem::path& certificate_path,
                                            const std::filesystem::path& private_key_path);

// Returns null if OpenSSL rejects `identity`. If `client_ca_pem` is not empty, a handshake requires
// a client certificate from one of its CAs.
std::shared_ptr<SSL_CTX> CreateTlsServerContext(const TlsIdentity& identity,
                                                absl::string_view client_ca_pem);

}  // namespace caravan
