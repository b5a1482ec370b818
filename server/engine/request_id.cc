#include "server/engine/request_id.h"

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/utf8.h"
#include "server/engine/request_validator.h"
#include "server/limits.h"

namespace caravan {

std::string GenerateRequestId() {
  thread_local absl::BitGen generator;
  return absl::StrFormat("%016x%016x", generator(), generator());
}

absl::Status ValidateRequestId(absl::string_view source, absl::string_view request_id) {
  RETURN_IF_ERROR(CheckFieldSize(source, request_id.size(), kMaxStringBytes, "bytes"));
  return CheckUtf8(source, request_id);
}

std::string EncodeRequestId(absl::string_view request_id) {
  std::string encoded;
  for (const unsigned char byte : request_id) {
    if (absl::ascii_isprint(byte)) {
      encoded += byte;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", byte);
    }
  }
  return encoded.substr(0, kMaxStringBytes);
}

}  // namespace caravan
