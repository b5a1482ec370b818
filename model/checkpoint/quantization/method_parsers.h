#pragma once

// The parser of each quant_method, and the functions that they share.

#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/json_node.h"
#include "model/checkpoint/config.h"

namespace caravan {

using SchemeMap = std::map<std::string, QuantizationScheme>;

// `dynamic_patterns` are the keys of root["dynamic"], in the order of the file.
absl::StatusOr<SchemeMap> ParseGptqSchemes(const JsonNode& root,
                                           std::span<const std::string> dynamic_patterns,
                                           WeightPacking packing,
                                           std::span<const MatrixModule> modules);

absl::StatusOr<SchemeMap> ParseCompressedTensorsSchemes(const JsonNode& root,
                                                        std::span<const MatrixModule> modules);

// Fails if `node` is not an object, or has a key that is not one of the space-separated
// `known_keys` and whose value is not null, false or empty.
absl::Status CheckUnknownKeysAreUnset(const JsonNode& node, absl::string_view known_keys);

// Returns kInt4 or kInt8.
absl::StatusOr<DType> ReadIntegerDType(const JsonNode& num_bits);

// Returns 0 for -1, which means one group per row.
absl::StatusOr<int> ReadGroupSize(const JsonNode& node);

// Reads [outputs, inputs] into `scheme`.
absl::Status ReadBlockSize(const JsonNode& node, QuantizationScheme& scheme);

}  // namespace caravan
