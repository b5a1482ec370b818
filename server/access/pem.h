#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace caravan {

using CertificateList = std::vector<std::shared_ptr<X509>>;

// Returns the certificates in `pem`, which may be none, and skips other objects. Fails if one is
// truncated or corrupt.
absl::StatusOr<CertificateList> ParsePemCertificates(absl::string_view pem);

// Returns the first private key in `pem`, or null if there is none or it is encrypted.
std::shared_ptr<EVP_PKEY> ParsePemPrivateKey(absl::string_view pem);

std::string FormatPemCertificate(const X509& certificate);

// Returns the reason of this thread's latest OpenSSL error, and clears the error queue.
const char* ConsumeOpenSslError();

}  // namespace caravan
