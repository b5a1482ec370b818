#include "kernels/cpu/gemm/block_packing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "kernels/cpu/gemm/block_layout.h"

namespace caravan::cpu {
namespace {

// The addresses of one column's part of a block.
struct PackedBlock {
  PackedBlock(const Matrix& matrix, const BlockLayout& layout, int column, int group, int block) {
    uint8_t* const group_start = static_cast<uint8_t*>(matrix.data) +
                                 column / kMicroPanelColumns * layout.GetMicroPanelBytes() +
                                 layout.GetGroupOffset(group);
    const size_t lane = column % kMicroPanelColumns;
    const size_t parameter_bytes = layout.is_int4 ? BlockLayout::kParameterBytes : 0;
    uint8_t* const first_parameters = group_start + BlockLayout::kScaleBytes;
    scale = group_start + lane * sizeof(float);
    parameters = first_parameters + block * parameter_bytes + 2 * lane;
    codes = first_parameters + layout.CountBlocks(group) * parameter_bytes +
            block * (layout.GetBlockBytes() - parameter_bytes) + lane * kQuadSize;
  }

  uint8_t* scale;
  uint8_t* parameters;
  uint8_t* codes;  // Successive quads are kQuadBytes apart.
};

uint32_t LoadQuad(const uint8_t* first_half, const uint8_t* second_half, int quad) {
  std::array<uint16_t, 2> pairs;
  std::memcpy(pairs.data(), first_half + 2 * quad, 2);
  std::memcpy(&pairs[1], second_half + 2 * quad, 2);
  return pairs[0] | static_cast<uint32_t>(pairs[1]) << 16;
}

}  // namespace

int SelectBlockGroupSize(const QuantizedMatrix& source) {
  return source.num_groups() == 1 ? kMaxBlockGroupSize
                                  : std::gcd(source.group_size, kMaxBlockGroupSize);
}

void PackBlockColumn(const QuantizedMatrix& source, size_t row, int column,
                     const Matrix& packed_matrix) {
  const BlockLayout layout(packed_matrix.format);
  const int half_size = layout.block_size / 2;
  for (int group = 0; group < layout.num_groups(); ++group) {
    const int source_group = group * layout.group_size / source.group_size;
    for (int block = 0; block < layout.CountBlocks(group); ++block) {
      const PackedBlock packed(packed_matrix, layout, column, group, block);
      std::memcpy(packed.scale, &source.scales[row * source.num_groups() + source_group],
                  sizeof(float));
      // A second half past the source's columns multiplies zeros, so it may repeat the first.
      const int first_k = group * layout.group_size + block * layout.block_size;
      const std::array half_starts = {
          first_k, first_k + half_size < source.num_columns ? first_k + half_size : first_k};
      const auto load_quad = [&](int quad) {
        return LoadQuad(source.GetCodes(row) + half_starts[0],
                        source.GetCodes(row) + half_starts[1], quad);
      };
      uint8_t* output = packed.codes;
      for (int quad = 0; quad < layout.block_size / kQuadSize; output += BlockLayout::kQuadBytes) {
        uint32_t codes = load_quad(quad++);
        if (layout.is_int4) codes |= load_quad(quad++) << 4;
        std::memcpy(output, &codes, sizeof(codes));
      }
      for (int half = 0; layout.is_int4 && half < 2; ++half) {
        const size_t subgroup = row * source.num_subgroups() + half_starts[half] / kSubgroupSize;
        packed.parameters[half] =
            (source.multipliers[subgroup] - 1) << 4 | source.zero_points[subgroup];
      }
    }
  }
}

void UnpackInt8BlockColumn(const Matrix& table, int column, float* output) {
  const BlockLayout layout(table.format);
  const int half_size = layout.block_size / 2;
  for (int first_k = 0; first_k < table.num_inputs; first_k += layout.block_size) {
    const PackedBlock packed(table, layout, column, first_k / layout.group_size,
                             first_k % layout.group_size / layout.block_size);
    float scale = 0;
    std::memcpy(&scale, packed.scale, sizeof(scale));
    for (int i = 0; i < std::min(layout.block_size, table.num_inputs - first_k); ++i) {
      const int quad = i % half_size / 2;
      const int code = packed.codes[quad * BlockLayout::kQuadBytes + i / half_size * 2 + i % 2];
      output[first_k + i] = scale * (code - 128);
    }
  }
}

}  // namespace caravan::cpu
