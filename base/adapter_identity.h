#pragma once

#include <cstdint>
#include <string>

namespace caravan {

// An index into the table of loaded LoRA adapters. It is reused after an unload.
using AdapterSlot = int;
inline constexpr AdapterSlot kNoAdapter = -1;

// Identifies a loaded LoRA adapter. Requests and cached blocks share one immutable instance.
struct AdapterIdentity {
  std::string name;
  // The SHA-256 of the adapter's matrices and scaling factors, as 64 hexadecimal digits.
  std::string digest;
  // Derived from `name` and `digest`, so every server computes the same id. In [1, 2^53).
  int64_t id = 0;
  AdapterSlot slot = kNoAdapter;
};

}  // namespace caravan
