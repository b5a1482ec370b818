#include "model/checkpoint/quantization/matrix_decoder.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <ranges>
#include <vector>

#include "base/numbers.h"
#include "base/status.h"
#include "model/checkpoint/quantization/code_unpacking.h"

namespace caravan {
namespace {

// A cache line of AWQ's packing has this many outputs.
constexpr int kRowsPerDecodeTask = 128;

// The order of a matrix's columns, in which each group has one scale in every part.
struct ColumnLayout {
  std::vector<int32_t> input_indices;  // Relative to the first input; a multiple of kSubgroupSize.
  int group_size;
  bool is_in_order;  // Padding can then only follow the last input.
};

ColumnLayout PlanColumns(std::span<const QuantizedRows> parts, Range columns) {
  const auto get_group = [&](const QuantizedRows& part, int input) {
    return part.module->group_indices[columns.offset + input];
  };
  std::vector<int32_t> inputs(columns.length);
  std::ranges::iota(inputs, 0);
  std::ranges::stable_sort(inputs, {}, [&](int input) { return get_group(parts.front(), input); });
  const auto have_same_scales = [&](int first_input, int second_input) {
    return std::ranges::all_of(parts, [&](const QuantizedRows& part) {
      return get_group(part, first_input) == get_group(part, second_input);
    });
  };

  // Each run of inputs with the same scales is padded to whole subgroups, and starts a group.
  ColumnLayout layout = {.group_size = 0};
  std::vector<int32_t>& indices = layout.input_indices;
  for (const auto run : inputs | std::views::chunk_by(have_same_scales)) {
    layout.group_size = std::gcd(layout.group_size, static_cast<int>(indices.size()));
    indices.append_range(run);
    indices.resize(RoundUp(static_cast<int>(indices.size()), kSubgroupSize), kPaddingInput);
  }
  if (layout.group_size == 0) layout.group_size = static_cast<int>(indices.size());
  layout.is_in_order = std::ranges::equal(indices | std::views::take(columns.length),
                                          std::views::iota(0, columns.length));
  return layout;
}

// Writes row `matrix_row` from row `module_row`, whose codes are in the order of the inputs.
// `module_groups` has the module's group for each group of the matrix.
void StoreDecodedRow(const QuantizedModule& module, int module_row, const uint8_t* input_codes,
                     std::span<const int> module_groups, size_t matrix_row,
                     QuantizedMatrix& matrix) {
  const size_t first_scale_index = module.GetScaleIndex(module_row, 0);
  const int32_t* const input_indices = matrix.input_indices.data();
  uint8_t* const codes = matrix.GetCodes(matrix_row);
  for (size_t group = 0; group < module_groups.size(); ++group) {
    const size_t scale_index = first_scale_index + module.GetScaleIndex(0, module_groups[group]);
    const uint8_t zero_point = module.zero_points[scale_index];
    const int begin = static_cast<int>(group) * matrix.group_size;
    const int end = std::min(begin + matrix.group_size, matrix.num_columns);
    matrix.scales[matrix_row * module_groups.size() + group] = module.scales[scale_index];
    if (matrix.dtype == DType::kInt8) {
      matrix.zero_points[matrix_row * module_groups.size() + group] = zero_point;
    } else if (matrix.dtype == DType::kInt4) {
      std::fill_n(&matrix.zero_points[matrix_row * matrix.num_subgroups() + begin / kSubgroupSize],
                  (end - begin) / kSubgroupSize, zero_point);
    }
    if (matrix.input_indices.empty()) {
      uint8_t* padding = std::copy(input_codes + begin,
                                   input_codes + std::min(end, matrix.num_inputs), codes + begin);
      std::fill(padding, codes + end, zero_point);
      continue;
    }
    for (int column = begin; column < end; ++column) {
      const int input = input_indices[column];
      codes[column] = input == kPaddingInput ? zero_point : input_codes[input];
    }
  }
}

absl::Status DecodePart(ThreadPool& thread_pool, const QuantizedRows& part, Range columns,
                        const ColumnLayout& layout, int first_matrix_row, QuantizedMatrix& matrix) {
  const QuantizedModule& module = *part.module;
  std::vector<int> module_groups;
  for (int column = 0; column < matrix.num_columns; column += matrix.group_size) {
    module_groups.push_back(module.group_indices[columns.offset + layout.input_indices[column]]);
  }
  // An odd number of cache lines, so that a tile's rows do not compete for one cache set.
  const size_t stride = RoundUp(columns.length, 128) + 64;
  std::vector<std::vector<uint8_t>> tiles(thread_pool.num_threads());
  std::atomic<bool> has_invalid_code = false;
  const auto decode_tile = [&](int task_index, int worker_index) {
    std::vector<uint8_t>& tile = tiles[worker_index];
    tile.resize(kRowsPerDecodeTask * stride);
    const int first_row = task_index * kRowsPerDecodeTask;
    const Range rows = {part.rows.offset + first_row,
                        std::min(kRowsPerDecodeTask, part.rows.length - first_row)};
    if (!UnpackCodes(module, rows, columns, tile.data(), stride)) has_invalid_code = true;
    for (int row = 0; row < rows.length; ++row) {
      StoreDecodedRow(module, rows.offset + row, &tile[row * stride], module_groups,
                      first_matrix_row + first_row + row, matrix);
    }
  };
  thread_pool.ParallelFor(CeilDiv(part.rows.length, kRowsPerDecodeTask), decode_tile);
  if (!has_invalid_code) return absl::OkStatus();
  return InvalidArgument(
      "tensor %s.weight has %s", module.name,
      matrix.dtype == DType::kFp8 ? "a NaN" : "a value outside the range of int4");
}

}  // namespace

bool CanShareMatrix(std::span<const QuantizedRows> parts) {
  const QuantizedModule& first_module = *parts.front().module;
  const bool is_in_order = std::ranges::is_sorted(first_module.group_indices);
  return std::ranges::all_of(parts, [&](const QuantizedRows& part) {
    const std::vector<int32_t>& groups = part.module->group_indices;
    return part.module->scheme.dtype == first_module.scheme.dtype &&
           (is_in_order ? std::ranges::is_sorted(groups) : groups == first_module.group_indices);
  });
}

absl::StatusOr<QuantizedMatrix> DecodeMatrix(ThreadPool& thread_pool,
                                             std::span<const QuantizedRows> parts, Range columns) {
  const ColumnLayout layout = PlanColumns(parts, columns);
  int num_rows = 0;
  for (const QuantizedRows& part : parts) num_rows += part.rows.length;
  QuantizedMatrix matrix =
      QuantizedMatrix::Allocate(parts.front().module->scheme.dtype, num_rows,
                                static_cast<int>(layout.input_indices.size()), layout.group_size);
  matrix.num_inputs = columns.length;
  if (!layout.is_in_order) matrix.input_indices = layout.input_indices;
  matrix.allows_8bit_activations = std::ranges::all_of(
      parts, [](const QuantizedRows& part) { return part.module->scheme.quantizes_activations; });
  for (int first_row = 0; const QuantizedRows& part : parts) {
    RETURN_IF_ERROR(DecodePart(thread_pool, part, columns, layout, first_row, matrix));
    first_row += part.rows.length;
  }
  return matrix;
}

}  // namespace caravan
