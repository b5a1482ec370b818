#pragma once

#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

struct OptionFlag {
  absl::string_view option_name;  // The name of a field, such as EngineOptions::num_threads.
  absl::string_view flag;         // The `caravan serve` flag that sets it.
};

std::span<const OptionFlag> GetOptionFlags();

// The layers below cli/ do not depend on flag names, so their messages name an option by its field,
// in backticks. Replaces each such name with its flag: "`num_threads` is 0" becomes "--threads is
// 0". All other text is unchanged. Thread-safe.
std::string ReplaceOptionNames(absl::string_view message);

}  // namespace caravan
