#pragma once

#include <cstddef>

namespace caravan {

// The bytes of a string from `start` up to, but not including, `end`.
struct ByteRange {
  size_t start;
  size_t end;

  bool operator==(const ByteRange&) const = default;
};

}  // namespace caravan
