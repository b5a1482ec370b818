#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace caravan {

// Parsers for numbers that users type. Every number is decimal, even with leading zeros, and may
// have a sign and surrounding whitespace. Every error is INVALID_ARGUMENT and quotes `text`.

absl::StatusOr<int64_t> ParseInt64(absl::string_view text);
absl::StatusOr<uint64_t> ParseUint64(absl::string_view text);

// Rejects NaN, infinities, and values that overflow or underflow a float.
absl::StatusOr<double> ParseFiniteNumber(absl::string_view text);

// Parses a number with an optional case-insensitive unit: "4096", "500MB" or "1.5 GiB". K, KB, M,
// MB and so on are powers of 1,000; Ki, KiB and so on are powers of 1,024. Rounds to a whole byte.
absl::StatusOr<int64_t> ParseByteSize(absl::string_view text);

}  // namespace caravan
