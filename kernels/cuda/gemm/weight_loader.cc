#include "kernels/cuda/gemm/weight_loader.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace caravan::cuda {
namespace {

static_assert(kInt4ChunkInputs == kSubgroupSize);

// Returns a power of two such that no stored group spans two groups of `source`.
int GetStoredGroupSize(const QuantizedMatrix& source) {
  const unsigned group_size = source.group_size;
  return source.num_groups() == 1 ? std::bit_ceil(group_size) : 1U << std::countr_zero(group_size);
}

size_t GetSourceGroupIndex(const QuantizedMatrix& source, const WeightFormat& format, size_t row,
                           int stored_group) {
  return row * source.num_groups() + stored_group * format.group_size / source.group_size;
}

void PackCodes(const QuantizedMatrix& source, const WeightFormat& format, size_t row,
               std::span<uint8_t> output) {
  const uint8_t* const codes = source.GetCodes(row);
  if (format.dtype != DType::kInt4) {
    std::memcpy(output.data(), codes, output.size());
    return;
  }
  for (size_t offset = 0; offset < output.size(); offset += sizeof(uint32_t)) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) word |= uint32_t{codes[2 * offset + i]} << GetInt4BitOffset(i);
    std::memcpy(&output[offset], &word, sizeof(word));
  }
}

void PackScales(const QuantizedMatrix& source, const WeightFormat& format, size_t row,
                std::span<float> output) {
  const float factor = format.dtype == DType::kFp8 ? 1 : 1 / kIntegerWeightUnit;
  for (size_t i = 0; i < output.size(); ++i) {
    output[i] = factor * source.scales[GetSourceGroupIndex(source, format, row, i)];
  }
}

void PackZeroPoints(const QuantizedMatrix& source, const WeightFormat& format, size_t row,
                    std::span<uint8_t> output) {
  for (size_t i = 0; i < output.size(); ++i) {
    const size_t subgroup = row * output.size() + i;
    output[i] = format.dtype == DType::kInt4
                    ? 16 * source.zero_points[subgroup] + source.multipliers[subgroup] - 1
                    : source.zero_points[GetSourceGroupIndex(source, format, row, i)];
  }
}

}  // namespace

absl::StatusOr<Matrix> WeightLoader::LoadMatrix(std::span<const TensorView> parts,
                                                MatrixKind kind) {
  Matrix matrix = {.num_inputs = parts.front().num_columns};
  for (const TensorView& part : parts) matrix.num_outputs += part.num_rows;
  RETURN_IF_ERROR(dispatcher_.RegisterMatrix(matrix, kind == MatrixKind::kGated));

  const size_t num_padded_outputs = RoundUp(matrix.num_outputs, kOutputAlignment);
  ASSIGN_OR_RETURN(matrix.data, arena_.AllocateZeros<std::byte>(
                                    num_padded_outputs * GetWeightRowBytes(matrix), stream_));
  int first_output = 0;
  for (const TensorView& part : parts) {
    RETURN_IF_ERROR(
        uploader_.UploadTensor(part, reinterpret_cast<Bf16*>(GetWeightRow(matrix, first_output))));
    first_output += part.num_rows;
  }
  return matrix;
}

template <typename Element>
absl::StatusOr<Element*> WeightLoader::UploadArray(const QuantizedMatrix& source,
                                                   const WeightFormat& format, size_t row_length,
                                                   auto pack_row) {
  ASSIGN_OR_RETURN(Element* const array,
                   arena_.AllocateZeros<Element>(
                       RoundUp(source.num_rows, kOutputAlignment) * row_length, stream_));
  const auto write_row = [&](int row, void* output) {
    pack_row(source, format, row, std::span(static_cast<Element*>(output), row_length));
  };
  RETURN_IF_ERROR(
      uploader_.UploadRows(source.num_rows, row_length * sizeof(Element), write_row, array));
  return array;
}

absl::StatusOr<Matrix> WeightLoader::LoadMatrix(const QuantizedMatrix& source, MatrixKind kind) {
  Matrix matrix = {.num_outputs = source.num_rows, .num_inputs = source.num_inputs};
  WeightFormat& format = matrix.format;
  format.dtype = source.dtype;
  format.num_stored_inputs = source.num_columns;
  format.group_size = GetStoredGroupSize(source);
  format.uses_8bit_activations = source.dtype == DType::kFp8 && source.allows_8bit_activations &&
                                 source.num_groups() == 1 && source.input_indices.empty() &&
                                 dispatcher_.supports_fp8();

  ASSIGN_OR_RETURN(matrix.data,
                   UploadArray<uint8_t>(source, format, GetWeightRowBytes(matrix), PackCodes));
  ASSIGN_OR_RETURN(format.scales,
                   UploadArray<float>(source, format, GetScalesPerRow(format), PackScales));
  if (const int row_length = GetZeroPointsPerRow(format); row_length > 0) {
    ASSIGN_OR_RETURN(format.zero_points,
                     UploadArray<uint8_t>(source, format, row_length, PackZeroPoints));
  }
  if (const auto indices = std::as_bytes(std::span(source.input_indices)); !indices.empty()) {
    ASSIGN_OR_RETURN(format.input_indices, arena_.Allocate<int32_t>(source.num_columns));
    const auto write_row = [&](int /*row*/, void* output) {
      std::memcpy(output, indices.data(), indices.size());
    };
    RETURN_IF_ERROR(uploader_.UploadRows(1, indices.size(), write_row, format.input_indices));
  }
  RETURN_IF_ERROR(dispatcher_.RegisterMatrix(matrix, kind == MatrixKind::kGated));
  return matrix;
}

}  // namespace caravan::cuda
