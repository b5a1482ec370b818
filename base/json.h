#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "nlohmann/json.hpp"

namespace caravan {

using Json = nlohmann::json;

// A syntax error, or nesting of more than 100 levels, is INVALID_ARGUMENT. A syntax error includes
// the line and column.
absl::StatusOr<Json> ParseJson(absl::string_view text);

// Errors include `path`. A missing file is NOT_FOUND.
absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path);

// Returns a null value if `object` has no member `key` or is not an object. For validated access,
// use JsonNode.
const Json& GetMemberOrNull(const Json& object, absl::string_view key);

}  // namespace caravan
