#pragma once

#include <vector>

#include "absl/strings/string_view.h"

namespace caravan {

// Flags of other inference servers that share one meaning.
struct ForeignFlag {
  // Each is a space-separated list. A name that ends with '*' matches any suffix.
  absl::string_view vllm_names;
  absl::string_view tensorrt_llm_names;
  absl::string_view llama_cpp_names;

  absl::string_view equivalent;  // A Caravan flag and an optional value, or empty if there is none.
  absl::string_view note;        // Optional.
};

// Returns the flags that users of other servers may pass to the Caravan command `command_name`.
// Flags that differ from Caravan's only by their underscores are omitted.
std::vector<ForeignFlag> GetForeignFlags(absl::string_view command_name);

}  // namespace caravan
