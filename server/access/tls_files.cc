#include "server/access/tls_files.h"

#include <openssl/ssl.h>

#include <algorithm>
#include <memory>
#include <ranges>

#include "base/files.h"
#include "base/status.h"
#include "server/access/pem.h"

namespace caravan {

absl::StatusOr<std::string> ReadCertificates(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string pem, ReadFile(path));
  const absl::StatusOr<CertificateList> certificates = ParsePemCertificates(pem);
  RETURN_IF_ERROR(WithContext(path.string(), certificates.status()));
  if (certificates->empty()) return InvalidArgument("%s has no PEM certificate", path.string());
  return pem;
}

absl::StatusOr<TlsIdentity> ReadTlsIdentity(const std::filesystem::path& certificate_path,
                                            const std::filesystem::path& private_key_path) {
  TlsIdentity identity;
  ASSIGN_OR_RETURN(identity.certificate_chain_pem, ReadCertificates(certificate_path));
  ASSIGN_OR_RETURN(identity.private_key_pem, ReadFile(private_key_path));
  const std::shared_ptr<EVP_PKEY> key = ParsePemPrivateKey(identity.private_key_pem);
  if (key == nullptr) {
    return InvalidArgument("%s has no PEM private key, or it is encrypted",
                           private_key_path.string());
  }
  ASSIGN_OR_RETURN(const CertificateList chain,
                   ParsePemCertificates(identity.certificate_chain_pem));
  if (X509_check_private_key(chain.front().get(), key.get()) != 1) {
    return InvalidArgument("%s is not the key of the first certificate in %s (%s)",
                           private_key_path.string(), certificate_path.string(),
                           ConsumeOpenSslError());
  }
  if (CreateTlsServerContext(identity, /*client_ca_pem=*/"") == nullptr) {
    return InvalidArgument("%s cannot be used for TLS (%s)", certificate_path.string(),
                           ConsumeOpenSslError());
  }
  return identity;
}

std::shared_ptr<SSL_CTX> CreateTlsServerContext(const TlsIdentity& identity,
                                                absl::string_view client_ca_pem) {
  std::shared_ptr<SSL_CTX> context_owner(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* const context = context_owner.get();
  const CertificateList chain =
      ParsePemCertificates(identity.certificate_chain_pem).value_or(CertificateList());
  // These calls apply OpenSSL's security level, which rejects short keys and weak signatures.
  if (context == nullptr || chain.empty() ||
      SSL_CTX_use_certificate(context, chain.front().get()) != 1 ||
      SSL_CTX_use_PrivateKey(context, ParsePemPrivateKey(identity.private_key_pem).get()) != 1 ||
      !std::ranges::all_of(chain | std::views::drop(1), [&](const auto& certificate) {
        return SSL_CTX_add1_chain_cert(context, certificate.get()) == 1;
      })) {
    return nullptr;
  }
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // A resumed session would lack the client's intermediate certificates.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  if (client_ca_pem.empty()) return context_owner;

  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  for (const auto& authority : ParsePemCertificates(client_ca_pem).value_or(CertificateList())) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get());
    SSL_CTX_add_client_CA(context, authority.get());
  }
  return context_owner;
}

}  // namespace caravan
