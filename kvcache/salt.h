#pragma once

// The salt of a root block, which separates the cached prefixes that requests must not share:
//
//   [tenant 0xFF] cache_salt [0xFD adapter name 0xFD adapter digest] [0xFE RoPE length]
//
// The separators never occur in UTF-8, so distinct keys have distinct salts.

#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

// `tenant` and `cache_salt` may be empty.
std::string BuildSalt(absl::string_view tenant, absl::string_view cache_salt);

// The name is part of the salt because a block's events carry one adapter name.
void AppendAdapterToSalt(absl::string_view name, absl::string_view digest, std::string& salt);

// `min_length` is the shortest sequence length that has the same extended RoPE frequencies.
void AppendRopeLengthToSalt(int min_length, std::string& salt);

// The views point into the argument of ParseSalt.
struct ParsedSalt {
  absl::string_view without_tenant;
  absl::string_view cache_salt;
  bool has_rope_length = false;
};

ParsedSalt ParseSalt(absl::string_view salt);

}  // namespace caravan
