#include "server/grpc/tls_credentials.h"

#include <cstdlib>
#include <string>

#include "grpc/grpc.h"
#include "grpc/grpc_security.h"

namespace caravan {
namespace {

// gRPC 1.51's C++ API cannot replace a certificate on demand. Its only dynamic provider polls the
// files, bypassing validation, and frees the old TLS context before validating the new
// one. The C API's fetcher is called before each handshake and keeps the old context on failure.
class ReloadableTlsCredentials final : public grpc::ServerCredentials {
 public:
  explicit ReloadableTlsCredentials(const Authenticator& authenticator)
      : authenticator_(authenticator),
        credentials_(grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                authenticator.requires_certificate()
                    ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                    : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
                FetchCertificateConfig, this))) {}
  ~ReloadableTlsCredentials() override { grpc_server_credentials_release(credentials_); }

 private:
  // gRPC serializes the calls.
  static grpc_ssl_certificate_config_reload_status FetchCertificateConfig(
      void* user_data, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadableTlsCredentials*>(user_data);
    const std::shared_ptr<const PortSecurity> security = self.authenticator_.GetSecurity();
    if (*security->tls_identity == self.identity_ && security->client_ca_pem == self.ca_pem_) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    self.identity_ = *security->tls_identity;
    self.ca_pem_ = security->client_ca_pem;
    const grpc_ssl_pem_key_cert_pair pair = {self.identity_.private_key_pem.c_str(),
                                             self.identity_.certificate_chain_pem.c_str()};
    // Debian's build asserts that there are CAs, even on a port that requests no certificate.
    const char* const ca_pem = self.ca_pem_.empty() ? pair.cert_chain : self.ca_pem_.c_str();
    *config = grpc_ssl_server_certificate_config_create(ca_pem, &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), credentials_);
  }

  // Unsupported: CallPolicy authenticates each call. Ignoring a processor would skip its checks.
  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {
    std::abort();
  }

  const Authenticator& authenticator_;
  grpc_server_credentials* const credentials_;
  // The values that FetchCertificateConfig last returned.
  TlsIdentity identity_;
  std::string ca_pem_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> CreateServerCredentials(
    const Authenticator& authenticator) {
  if (!authenticator.GetSecurity()->tls_identity) return grpc::InsecureServerCredentials();
  return std::make_shared<ReloadableTlsCredentials>(authenticator);
}

}  // namespace caravan
