#pragma once

#include <cstdint>

namespace caravan {

constexpr int CeilDiv(int value, int divisor) { return (value + divisor - 1) / divisor; }

constexpr int RoundUp(int value, int multiple) { return CeilDiv(value, multiple) * multiple; }

// SplitMix64's output function: a bijection whose results look independent for adjacent inputs.
// Its results are identical on every platform, unlike those of <random>'s distributions.
constexpr uint64_t Mix64(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// The high 24 bits as a float in [0, 1).
constexpr float ToUniformFloat(uint64_t bits) { return static_cast<float>(bits >> 40) * 0x1p-24F; }

}  // namespace caravan
