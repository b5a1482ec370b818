#pragma once

#include <cmath>
#include <limits>
#include <vector>

namespace caravan {

// The rotary position embedding of a model, after scaling. Element i of a head is paired with
// element i + num_pairs(), and the elements from 2 * num_pairs() on are not rotated.
struct RopeConfig {
  int num_pairs() const { return static_cast<int>(frequencies.size()); }
  bool operator==(const RopeConfig&) const = default;

  // In radians per position, for a sequence of at most `original_length` tokens.
  std::vector<float> frequencies;
  // Multiplies every cosine and sine (YaRN and LongRoPE).
  float attention_factor = 1;

  int original_length = std::numeric_limits<int>::max();
  // For a sequence longer than `original_length`. Empty if `original_length` is the default.
  std::vector<float> long_frequencies;
  // If positive (dynamic NTK), `long_frequencies` also decrease with the sequence length.
  float dynamic_factor = 0;
};

// A RopeConfig whose arrays are in a device's memory.
struct RopeView {
  static RopeView FromConfig(const RopeConfig& config) {
    return {config.frequencies.data(), config.long_frequencies.data(), config.num_pairs(),
            config.attention_factor,   config.original_length,         config.dynamic_factor};
  }

  // Writes element `pair` of a token's row of the RoPE table: `num_pairs` cosines, then the sines.
  // `rope_length` is that of its BatchSequence.
  constexpr void WriteTableEntry(int position, int rope_length, int pair, float* row) const {
    const int sequence_length = rope_length > position ? rope_length : position + 1;
    const float angle = static_cast<float>(position) * ComputeFrequency(sequence_length, pair);
    row[pair] = cosf(angle) * attention_factor;
    row[num_pairs + pair] = sinf(angle) * attention_factor;
  }

  constexpr float ComputeFrequency(int sequence_length, int pair) const {
    if (sequence_length <= original_length) return frequencies[pair];
    if (dynamic_factor == 0 || pair == 0) return long_frequencies[pair];
    // Equivalent to multiplying rope_theta by ntk_scale^(num_pairs / (num_pairs - 1)).
    const float ntk_scale = 1 + dynamic_factor *
                                    static_cast<float>(sequence_length - original_length) /
                                    original_length;
    return long_frequencies[pair] * powf(ntk_scale, static_cast<float>(-pair) / (num_pairs - 1));
  }

  const float* frequencies;
  const float* long_frequencies;
  int num_pairs;
  float attention_factor;
  int original_length;
  float dynamic_factor;
};

}  // namespace caravan
