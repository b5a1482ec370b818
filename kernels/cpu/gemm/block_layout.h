#pragma once

// The operands of a GEMM with 8-bit activations, whose weights are int4 or int8.
//
// K is divided into groups, each with one scale for a row of activations and one for a column of
// weights. A group is divided into blocks of 64 inputs, or of 32 if the group size is 32. Each half
// of a block has its own int4 multiplier and zero point.
//
// A 32-bit lane holds a quad: two consecutive inputs of a block's first half, then the two
// corresponding inputs of its second half. An x86 multiply-add of bytes therefore keeps the halves
// in separate int16 sums, and one pmaddwd applies both multipliers.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/gemm/layout.h"
#include "kernels/quantization/quantized_matrix.h"

namespace caravan::cpu {

inline constexpr int kMaxBlockSize = 2 * kSubgroupSize;
inline constexpr int kMaxBlockGroupSize = 256;
inline constexpr int kQuadSize = 4;

// One block of a row of activations.
struct ActivationBlock {
  std::array<int8_t, kMaxBlockSize> quads;
  std::array<int16_t, 2> negated_sums;  // Of each half, for the zero points.
  float scale;                          // The group's.
  // Whether the group has an outlier. The rounding errors of such a group are quantized as a second
  // row, the residual, so that the group's other values keep their precision.
  bool has_residual;
  uint16_t residual_group_end;  // In a row's first block. No group from here on has a residual.
};

// A micro-panel is a sequence of groups, each of which is stored as:
//
//   float   scales[16]
//   uint8_t parameters[blocks][16][2]      int4 only: (multiplier - 1) << 4 | zero_point, per half.
//   uint8_t codes[blocks][quads][16][4]    In int4, an odd quad is in the preceding one's high
//   bits.
struct BlockLayout {
  explicit constexpr BlockLayout(const WeightFormat& format)
      : is_int4(format.dtype == DType::kInt4),
        group_size(format.group_size),
        block_size(std::min(group_size, kMaxBlockSize)),
        num_blocks(CeilDiv(format.num_stored_inputs, block_size)),
        blocks_per_group(group_size / block_size) {}

  static constexpr int kScaleBytes = kMicroPanelColumns * sizeof(float);
  static constexpr int kParameterBytes = 2 * kMicroPanelColumns;
  static constexpr int kQuadBytes = kMicroPanelColumns * kQuadSize;

  constexpr int num_groups() const { return CeilDiv(num_blocks, blocks_per_group); }

  // The last group may be short.
  constexpr int CountBlocks(int group) const {
    return std::min(blocks_per_group, num_blocks - group * blocks_per_group);
  }

  constexpr size_t GetBlockBytes() const {
    const size_t num_codes = static_cast<size_t>(block_size) * kMicroPanelColumns;
    return is_int4 ? kParameterBytes + num_codes / 2 : num_codes;
  }
  constexpr size_t GetGroupOffset(int group) const {
    return group * (kScaleBytes + blocks_per_group * GetBlockBytes());
  }
  constexpr size_t GetMicroPanelBytes() const {
    return static_cast<size_t>(num_groups()) * kScaleBytes + num_blocks * GetBlockBytes();
  }

  bool is_int4;
  int group_size;  // 32, 64, 128 or 256.
  int block_size;
  int num_blocks;
  int blocks_per_group;
};

// The bytes of a panel in either layout.
inline size_t GetPanelBytes(const Matrix& matrix) {
  const WeightFormat& format = matrix.format;
  return kMicroPanelsPerPanel *
         (format.uses_8bit_activations
              ? BlockLayout(format).GetMicroPanelBytes()
              : GetMicroPanelSize(format.num_stored_inputs) * GetPairBytes(format.dtype));
}

}  // namespace caravan::cpu
