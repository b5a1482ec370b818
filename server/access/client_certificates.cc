#include "server/access/client_certificates.h"

#include <openssl/x509.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/access/api_keys.h"
#include "server/access/pem.h"

namespace caravan {
namespace {

absl::StatusOr<std::shared_ptr<X509>> ParseClientCertificate(absl::string_view pem) {
  const absl::StatusOr<CertificateList> certificates = ParsePemCertificates(pem);
  if (certificates.ok() && !certificates->empty()) return certificates->front();
  return absl::UnauthenticatedError("this port needs a client certificate");
}

// Returns the subject's common name, truncated, with "_" for each byte that a log would escape.
std::string GetPrintableCommonName(const X509& certificate) {
  std::array<char, kMaxTenantNameLength + 1> buffer = {};
  X509_NAME_get_text_by_NID(X509_get_subject_name(&certificate), NID_commonName, buffer.data(),
                            buffer.size());
  std::string name = buffer.data();
  std::ranges::replace_if(
      name,
      [](char character) {
        return !absl::ascii_isalnum(character) && !std::string_view(".-@").contains(character);
      },
      '_');
  return name;
}

absl::string_view ViewBytes(const unsigned char* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

absl::StatusOr<TenantIdentity> GetCertificateTenant(absl::string_view port_name,
                                                    absl::string_view certificate_pem) {
  ASSIGN_OR_RETURN(const std::shared_ptr<X509> certificate,
                   ParseClientCertificate(certificate_pem));
  const unsigned char* subject_der = nullptr;
  size_t subject_size = 0;
  X509_NAME_get0_der(X509_get_subject_name(certificate.get()), &subject_der, &subject_size);
  const ASN1_BIT_STRING* const public_key = X509_get0_pubkey_bitstr(certificate.get());
  return MakeUnnamedTenant(
      port_name, absl::StrCat(kCertificateTenantPrefix, GetPrintableCommonName(*certificate), ":"),
      absl::StrCat(ViewBytes(subject_der, subject_size),
                   ViewBytes(ASN1_STRING_get0_data(public_key), ASN1_STRING_length(public_key))));
}

absl::Status VerifyCertificateChain(absl::string_view certificate_pem,
                                    absl::string_view intermediates_pem, absl::string_view ca_pem) {
  ASSIGN_OR_RETURN(const std::shared_ptr<X509> certificate,
                   ParseClientCertificate(certificate_pem));
  const std::shared_ptr<X509_STORE> store(X509_STORE_new(), X509_STORE_free);
  for (const auto& authority : ParsePemCertificates(ca_pem).value_or(CertificateList())) {
    X509_STORE_add_cert(store.get(), authority.get());
  }
  X509_STORE_set_flags(store.get(), X509_V_FLAG_NO_CHECK_TIME);

  const CertificateList intermediates =
      ParsePemCertificates(intermediates_pem).value_or(CertificateList());
  const std::shared_ptr<STACK_OF(X509)> untrusted(
      sk_X509_new_null(), [](STACK_OF(X509) * stack) { sk_X509_free(stack); });
  for (const auto& intermediate : intermediates) sk_X509_push(untrusted.get(), intermediate.get());

  const std::shared_ptr<X509_STORE_CTX> context(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  if (X509_STORE_CTX_init(context.get(), store.get(), certificate.get(), untrusted.get()) == 1 &&
      X509_verify_cert(context.get()) == 1) {
    return absl::OkStatus();
  }
  ConsumeOpenSslError();
  return absl::UnauthenticatedError(
      absl::StrCat("the client certificate is no longer trusted on this port: ",
                   X509_verify_cert_error_string(X509_STORE_CTX_get_error(context.get()))));
}

}  // namespace caravan
