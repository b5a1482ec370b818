#include "base/sha256.h"

#include <openssl/sha.h>

#include "absl/strings/escaping.h"
#include "base/bytes.h"

namespace caravan {

Sha256Digest ComputeSha256(absl::string_view bytes) {
  Sha256Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

std::string FormatDigest(const Sha256Digest& digest) {
  return absl::BytesToHexString(ViewObjectBytes(digest));
}

}  // namespace caravan
