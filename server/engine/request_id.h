#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace caravan {

// The header that carries a request id, in both directions.
inline constexpr char kRequestIdHeader[] = "x-request-id";

// Returns 32 random hexadecimal digits.
std::string GenerateRequestId();

// INVALID_ARGUMENT, naming `source`, unless `request_id` is UTF-8 of at most kMaxStringBytes.
absl::Status ValidateRequestId(absl::string_view source, absl::string_view request_id);

// Returns `request_id` for a header or an error message: each byte that is not printable ASCII is
// percent-encoded, and the result is truncated to kMaxStringBytes.
std::string EncodeRequestId(absl::string_view request_id);

}  // namespace caravan
