#pragma once

#include <optional>
#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

// Lowercases `name`, removes its leading hyphens, and replaces its underscores with hyphens.
std::string NormalizeName(absl::string_view name);

// Returns the candidate of which `name` is most likely a misspelling or an abbreviation, if any is
// similar enough. Names are compared after NormalizeName.
std::optional<std::string> FindClosestName(absl::string_view name,
                                           std::span<const std::string> candidates);

}  // namespace caravan
