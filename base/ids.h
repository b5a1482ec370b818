#pragma once

#include <cstdint>

namespace caravan {

using TokenId = int32_t;

// An index into the KV pool. Slot `s` is token `s % tokens_per_block` of block
// `s / tokens_per_block`.
using BlockId = int32_t;
inline constexpr BlockId kNoBlock = -1;

// Fills block `destination` with the keys and values of block `source`.
struct BlockCopy {
  BlockId source;
  BlockId destination;
};

}  // namespace caravan
