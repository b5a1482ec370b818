#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace caravan {

struct ConfigEntry {
  std::string key;
  std::optional<std::string> value;  // Unset if the line has only a key, or is YAML.
  bool is_yaml = false;              // The line is `KEY: VALUE`.
};

// Parses one line of a --config file: `KEY = VALUE`, with an optional trailing comment. VALUE is
// bare, in single quotes, or in double quotes with backslash escapes. Returns nullopt for a line
// without an entry.
//
// CLI11 2.1's own parser is not used, because it truncates a quoted value at '#', and splits a bare
// one such as [::1]:50051 or 1.5 GiB.
absl::StatusOr<std::optional<ConfigEntry>> ParseConfigLine(absl::string_view line);

}  // namespace caravan
