#include "kernels/cpu/gemm/packing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/cpu/gemm/block_packing.h"

namespace caravan::cpu {
namespace {

// Maps the rows of a source matrix to packed columns.
struct ColumnOrder {
  int num_columns() const {
    return kind == MatrixKind::kGated ? 2 * RoundUp(num_rows / 2, kGateColumnsPerPanel) : num_rows;
  }

  int GetColumn(int row) const {
    if (kind != MatrixKind::kGated) return row;
    const int output = row % (num_rows / 2);
    return output + (output / kGateColumnsPerPanel + row / (num_rows / 2)) * kGateColumnsPerPanel;
  }

  int num_rows;
  MatrixKind kind;
};

absl::StatusOr<Matrix> AllocateMatrix(int num_outputs, int num_inputs, const WeightFormat& format,
                                      bool has_zero_points, Arena& arena) {
  Matrix matrix = {.num_outputs = num_outputs, .num_inputs = num_inputs, .format = format};
  const size_t num_scales = GetScaleIndex(format, PadToPanels(num_outputs), 0);
  if (format.dtype != DType::kBf16 && !format.uses_8bit_activations) {
    ASSIGN_OR_RETURN(matrix.format.scales, arena.Allocate<float>(num_scales));
  }
  if (has_zero_points) {
    ASSIGN_OR_RETURN(matrix.format.zero_points, arena.Allocate<uint8_t>(num_scales));
  }
  const size_t num_bytes = CountPanels(matrix) * GetPanelBytes(matrix);
  ASSIGN_OR_RETURN(matrix.data, arena.Allocate<std::byte>(num_bytes));
  return matrix;
}

// Adjacent columns share cache lines, so a task has a panel's worth of rows.
void ParallelForPanelRows(ThreadPool& thread_pool, int num_rows,
                          absl::FunctionRef<void(int first_row, int end_row)> pack_rows) {
  thread_pool.ParallelFor(CeilDiv(num_rows, kPanelColumns), [&](int task_index, int) {
    pack_rows(task_index * kPanelColumns, std::min(num_rows, (task_index + 1) * kPanelColumns));
  });
}

void PackBf16Column(const TensorView& source, int row, int column, const Matrix& packed_matrix) {
  std::vector<Bf16> values(RoundUp(source.num_columns, 2));
  source.ReadRow(row, values.data());
  Bf16Pair* pair = GetPackedColumn<Bf16Pair>(packed_matrix, column);
  for (int k = 0; k < source.num_columns; k += 2, pair += kMicroPanelColumns) {
    *pair = static_cast<Bf16Pair>(values[k]) | static_cast<Bf16Pair>(values[k + 1]) << 16;
  }
}

// Packs a row of int8 or fp8 weights as pairs.
void PackByteColumn(const QuantizedMatrix& source, size_t row, int column,
                    const Matrix& packed_matrix) {
  const WeightFormat& format = packed_matrix.format;
  const bool is_fp8 = source.dtype == DType::kFp8;
  const uint16_t sign_flip = is_fp8 ? 0 : 0x8080;  // Subtracts 128 from both codes.
  const uint8_t* const codes = source.GetCodes(row);
  uint16_t* pair = GetPackedColumn<uint16_t>(packed_matrix, column);
  for (int k = 0; k < format.num_stored_inputs; k += 2, pair += kMicroPanelColumns) {
    *pair = (codes[k] | codes[k + 1] << 8) ^ sign_flip;
  }
  for (int group = 0; group < source.num_groups(); ++group) {
    const size_t source_index = row * source.num_groups() + group;
    const size_t index = GetScaleIndex(format, column, group);
    format.scales[index] = source.scales[source_index] * (is_fp8 ? kFp8ScaleFactor : 1);
    if (format.zero_points != nullptr) format.zero_points[index] = source.zero_points[source_index];
  }
}

WeightFormat SelectFormat(const Kernels& kernels, const QuantizedMatrix& source) {
  const bool uses_8bit_activations =
      source.dtype == DType::kInt4 ||
      (source.dtype == DType::kInt8 && source.allows_8bit_activations &&
       kernels.has_int8_dot_product() && source.IsSymmetric());
  return {
      .dtype = source.dtype,
      .num_stored_inputs = source.input_indices.empty() ? source.num_inputs : source.num_columns,
      .group_size = uses_8bit_activations ? SelectBlockGroupSize(source) : source.group_size,
      .uses_8bit_activations = uses_8bit_activations};
}

template <typename Element>
void UnpackPairs(const Matrix& table, int column, float* output, auto convert_to_float) {
  using Pair = std::array<Element, 2>;
  const Pair* const pairs = GetPackedColumn<Pair>(table, column);
  const float scale = table.format.scales == nullptr ? 1 : table.format.scales[column];
  for (int k = 0; k < table.num_inputs; ++k) {
    output[k] = convert_to_float(pairs[GetMicroPanelSize(k)][k % 2]) * scale;
  }
}

}  // namespace

absl::StatusOr<Matrix> PackMatrix(ComputeContext context, std::span<const TensorView> parts,
                                  MatrixKind kind, Arena& arena) {
  ColumnOrder order = {.num_rows = 0, .kind = kind};
  for (const TensorView& part : parts) order.num_rows += part.num_rows;
  const int num_inputs = parts.front().num_columns;
  const WeightFormat format = {.dtype = context.kernels.SelectStorageDType(DType::kBf16),
                               .num_stored_inputs = num_inputs,
                               .group_size = num_inputs};
  ASSIGN_OR_RETURN(const Matrix matrix, AllocateMatrix(order.num_columns(), num_inputs, format,
                                                       /*has_zero_points=*/false, arena));
  int row_offset = 0;
  for (const TensorView& part : parts) {
    PackRows(context, part, matrix, [&](int row) { return order.GetColumn(row_offset + row); });
    row_offset += part.num_rows;
  }
  return matrix;
}

void PackRows(ComputeContext context, const TensorView& source, const Matrix& matrix,
              absl::FunctionRef<int(int row)> get_column) {
  ParallelForPanelRows(context.thread_pool, source.num_rows, [&](int first_row, int end_row) {
    std::vector<float> values(PadToPanels(matrix.num_inputs));
    for (int row = first_row; row < end_row; ++row) {
      if (matrix.format.dtype == DType::kBf16) {
        PackBf16Column(source, row, get_column(row), matrix);
      } else {
        source.ReadRow(row, values.data());
        context.kernels.QuantizeWeightColumn(values.data(), get_column(row), matrix);
      }
    }
  });
}

absl::StatusOr<Matrix> PackMatrix(ComputeContext context, const QuantizedMatrix& source,
                                  MatrixKind kind, Arena& arena) {
  const ColumnOrder order = {source.num_rows, kind};
  WeightFormat format = SelectFormat(context.kernels, source);
  if (!source.input_indices.empty()) {
    ASSIGN_OR_RETURN(format.input_indices, arena.Allocate<int32_t>(source.num_columns));
    std::ranges::copy(source.input_indices, format.input_indices);
  }
  const bool has_zero_points = !format.uses_8bit_activations && !source.IsSymmetric();
  ASSIGN_OR_RETURN(const Matrix matrix, AllocateMatrix(order.num_columns(), source.num_inputs,
                                                       format, has_zero_points, arena));
  const auto pack_column = format.uses_8bit_activations ? PackBlockColumn : PackByteColumn;
  ParallelForPanelRows(context.thread_pool, source.num_rows, [&](int first_row, int end_row) {
    for (int row = first_row; row < end_row; ++row) {
      pack_column(source, row, order.GetColumn(row), matrix);
    }
  });
  return matrix;
}

void UnpackColumn(const Matrix& table, int column, float* output) {
  if (table.format.uses_8bit_activations) return UnpackInt8BlockColumn(table, column, output);
  switch (table.format.dtype) {
    case DType::kInt16:
      return UnpackPairs<int16_t>(table, column, output, std::identity());
    case DType::kInt8:
      return UnpackPairs<int8_t>(table, column, output, std::identity());
    case DType::kFp8:
      return UnpackPairs<Fp8>(table, column, output,
                              [](Fp8 value) { return FromFp8(value) / kFp8ScaleFactor; });
    default:
      return UnpackPairs<Bf16>(table, column, output, FromBf16);
  }
}

}  // namespace caravan::cpu
