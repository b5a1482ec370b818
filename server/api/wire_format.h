#pragma once

// Inspects a serialized Protobuf request without allocating.

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/descriptor.h"

namespace caravan {

// Returns a bound on the heap memory of the parsed message, which can be 50 times its serialized
// size. INVALID_ARGUMENT if it is malformed, or has a string that is not UTF-8.
absl::StatusOr<int64_t> EstimateParsedBytes(const google::protobuf::Descriptor& descriptor,
                                            absl::string_view serialized);

// Returns the value of a top-level string field, unvalidated, or an empty view if there is none.
absl::string_view FindStringField(int field_number, absl::string_view serialized);

}  // namespace caravan
