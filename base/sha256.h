#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

using Sha256Digest = std::array<uint8_t, 32>;
inline constexpr int kSha256HexLength = 64;

Sha256Digest ComputeSha256(absl::string_view bytes);

// Returns `digest` in lowercase hexadecimal.
std::string FormatDigest(const Sha256Digest& digest);

inline std::string ComputeSha256Hex(absl::string_view bytes) {
  return FormatDigest(ComputeSha256(bytes));
}

}  // namespace caravan
