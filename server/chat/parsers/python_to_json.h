#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

// Rewrites Python literals as JSON, and each call with keyword arguments, such as f(a=1) or Llama's
// f.call(a=1), as {"name": "f", "arguments": {"a": 1}}. It does not validate: for any other
// `expression`, the result is not valid JSON.
std::string TranslatePythonToJson(absl::string_view expression);

}  // namespace caravan
