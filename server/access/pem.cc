#include "server/access/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include "base/status.h"

namespace caravan {
namespace {

std::shared_ptr<BIO> CreateMemoryBio(absl::string_view bytes) {
  // OpenSSL rejects the null pointer of an empty view.
  return {BIO_new_mem_buf(bytes.empty() ? "" : bytes.data(), static_cast<int>(bytes.size())),
          BIO_free};
}

// Prevents OpenSSL from prompting on the terminal.
int RejectPasswordRequest(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* /*data*/) {
  return -1;
}

}  // namespace

absl::StatusOr<CertificateList> ParsePemCertificates(absl::string_view pem) {
  const std::shared_ptr<BIO> input = CreateMemoryBio(pem);
  CertificateList certificates;
  while (X509* const certificate =
             PEM_read_bio_X509_AUX(input.get(), nullptr, RejectPasswordRequest, nullptr)) {
    certificates.emplace_back(certificate, X509_free);
  }
  const bool is_end_of_input = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  const char* const reason = ConsumeOpenSslError();
  if (is_end_of_input) return certificates;
  return InvalidArgument("certificate %d is truncated or corrupt (%s)", certificates.size() + 1,
                         reason);
}

std::shared_ptr<EVP_PKEY> ParsePemPrivateKey(absl::string_view pem) {
  EVP_PKEY* const key =
      PEM_read_bio_PrivateKey(CreateMemoryBio(pem).get(), nullptr, RejectPasswordRequest, nullptr);
  ERR_clear_error();
  return {key, EVP_PKEY_free};
}

std::string FormatPemCertificate(const X509& certificate) {
  const std::shared_ptr<BIO> output(BIO_new(BIO_s_mem()), BIO_free);
  PEM_write_bio_X509(output.get(), &certificate);
  char* data = nullptr;
  const size_t num_bytes = BIO_get_mem_data(output.get(), &data);
  return {data, num_bytes};
}

const char* ConsumeOpenSslError() {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? "unknown OpenSSL error" : reason;
}

}  // namespace caravan
