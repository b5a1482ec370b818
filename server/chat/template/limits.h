#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"

namespace caravan::jinja {

inline constexpr size_t kMaxSourceBytes = 1 << 20;

// The bounds on one rendering.
struct Limits {
  // A step is one syntax node, one element of a collection, or 16 bytes of a string. Unlike a
  // timeout, a step budget gives the same result on every machine and under any load.
  int64_t max_steps = 10'000'000;
  int max_depth = 1000;  // Of the interpreter's recursion, which bounds its stack usage.
  size_t max_memory_bytes = 128 << 20;
  size_t max_text_bytes = 4 << 20;  // Of the output, and of each string that the template builds.
};

// Is called with the new total before memory is allocated. An error cancels the rendering.
using ReserveMemoryCallback = std::function<absl::Status(int64_t total_bytes)>;

}  // namespace caravan::jinja
