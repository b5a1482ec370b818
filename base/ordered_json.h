#pragma once

// Parses a client's JSON, for which the order of an object's keys matters.

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "nlohmann/json.hpp"

namespace caravan {

using OrderedJson = nlohmann::ordered_json;

// Takes linear time, whereas OrderedJson::parse is quadratic in the size of an object. As in
// Python, a repeated key has its first position and its last value. A syntax error, or nesting of
// more than 100 levels, is INVALID_ARGUMENT.
absl::StatusOr<OrderedJson> ParseOrderedJson(absl::string_view text);

// Returns an upper bound on the peak heap memory of ParseOrderedJson(text).
int64_t EstimateOrderedJsonBytes(absl::string_view text);

}  // namespace caravan
