#include "base/dtype.h"

#include <array>
#include <cstring>
#include <utility>

namespace caravan {
namespace {

template <typename T>
T LoadUnaligned(const std::byte* data, size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

float FromFp16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = (half & 0x7fffU) << 13;
  if ((half & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude);
  // The multiplication rebiases the exponent and normalizes subnormals.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

float LoadAsFloat(const TensorView& tensor, size_t index) {
  if (tensor.dtype == DType::kFp32) return LoadUnaligned<float>(tensor.data, index);
  const auto bits = LoadUnaligned<uint16_t>(tensor.data, index);
  return tensor.dtype == DType::kBf16 ? FromBf16(Bf16{bits}) : FromFp16(bits);
}

}  // namespace

const char* GetDTypeName(DType dtype) {
  constexpr std::array kNames = {"bf16", "fp16", "fp32", "int16", "int8", "int4", "fp8"};
  return kNames[std::to_underlying(dtype)];
}

TensorView TensorView::SliceRows(int start_row, int row_count) const {
  return {dtype, row_count, num_columns,
          data + static_cast<size_t>(start_row) * stride * GetDTypeSize(dtype), stride};
}

TensorView TensorView::SliceColumns(int start_column, int column_count) const {
  return {dtype, num_rows, column_count, data + start_column * GetDTypeSize(dtype), stride};
}

void TensorView::ReadRow(int row, float* output) const {
  const size_t row_offset = static_cast<size_t>(row) * stride;
  const TensorView view = *this;  // `output` cannot alias a copy, so the loop is vectorized.
  for (int i = 0; i < view.num_columns; ++i) output[i] = LoadAsFloat(view, row_offset + i);
}

void TensorView::ReadRow(int row, Bf16* output) const {
  const size_t row_offset = static_cast<size_t>(row) * stride;
  if (dtype == DType::kBf16) {
    std::memcpy(output, data + row_offset * sizeof(Bf16), num_columns * sizeof(Bf16));
    return;
  }
  for (int i = 0; i < num_columns; ++i) output[i] = ToBf16(LoadAsFloat(*this, row_offset + i));
}

}  // namespace caravan
