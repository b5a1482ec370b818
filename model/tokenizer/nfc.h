#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace caravan::tokenizer {

// Returns Unicode Normalization Form C of `text`, which must be valid UTF-8. Takes O(n log n) time.
std::string NormalizeNfc(absl::string_view text);

}  // namespace caravan::tokenizer
