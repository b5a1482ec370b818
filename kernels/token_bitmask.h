#pragma once

// A set of tokens in xgrammar's layout: token `t` is bit `t % 32` of word `t / 32`. The bits past
// the vocabulary are unspecified.

#include <cstdint>

#include "base/ids.h"
#include "base/numbers.h"

namespace caravan {

using BitmaskWord = int32_t;

inline constexpr int kTokensPerBitmaskWord = 32;

constexpr int GetBitmaskWordCount(int vocab_size) {
  return CeilDiv(vocab_size, kTokensPerBitmaskWord);
}

// The bit of `token` within its word.
constexpr BitmaskWord GetTokenBit(TokenId token) {
  return BitmaskWord{1} << token % kTokensPerBitmaskWord;
}

constexpr bool ContainsToken(const BitmaskWord* bitmask, TokenId token) {
  return (bitmask[token / kTokensPerBitmaskWord] & GetTokenBit(token)) != 0;
}

constexpr void InsertToken(BitmaskWord* bitmask, TokenId token) {
  bitmask[token / kTokensPerBitmaskWord] |= GetTokenBit(token);
}

constexpr void EraseToken(BitmaskWord* bitmask, TokenId token) {
  bitmask[token / kTokensPerBitmaskWord] &= ~GetTokenBit(token);
}

}  // namespace caravan
