#pragma once

// The packed layout of a GEMM's right operand. Weights, cached keys and cached values all use it,
// so one micro-kernel serves all three. A micro-panel has 16 columns and any even K. It is stored
// as [K / 2][16] pairs, where a pair is the elements k and k + 1 of one column. Weights that are
// multiplied by 8-bit activations use block_layout.h instead.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/numbers.h"
#include "kernels/batch.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

// Element k is in the low half of a pair.
using Bf16Pair = uint32_t;
using Int16Pair = int32_t;
using Int8Pair = int16_t;
using Fp8Pair = uint16_t;

// The kernels read an Fp8 as an fp16, which divides it by this factor. The scales include the
// factor.
inline constexpr float kFp8ScaleFactor = 256;

template <typename IntegerPair>
using PairElement = std::conditional_t<std::is_same_v<IntegerPair, Int16Pair>, int16_t, int8_t>;

// A micro-panel is bf16, int16, int8 or fp8. All but bf16 have a float scale for each token, or for
// each output and group. int16 replaces bf16 on targets where an int16 GEMM is faster than a float
// GEMM.
constexpr size_t GetPairBytes(DType dtype) { return 2 * GetDTypeSize(dtype); }

// A row of an int16 left operand is quantized in groups along K, and each group is followed by its
// float scale. An outlier therefore reduces the precision of its own group only.
inline constexpr int kQuantGroupSize = 512;
inline constexpr int kInt16PerScale = sizeof(float) / sizeof(int16_t);
inline constexpr int kQuantGroupStride = kQuantGroupSize + kInt16PerScale;

inline constexpr int kMicroPanelColumns = 16;

// A panel is the micro-panels that one call of Gemm multiplies.
inline constexpr int kMicroPanelsPerPanel = 4;
inline constexpr int kPanelColumns = kMicroPanelsPerPanel * kMicroPanelColumns;

// Each panel of a gated matrix has this many gate columns, followed by as many up columns.
inline constexpr int kGateColumnsPerPanel = kPanelColumns / 2;

// Activation rows are padded to whole panels. The padding of a float row is zero or ignored.
constexpr int PadToPanels(int num_columns) { return RoundUp(num_columns, kPanelColumns); }

// In elements. The 32 extra elements map the rows of a tile to different cache sets.
constexpr int GetActivationStride(int num_columns) { return PadToPanels(num_columns) + 32; }

// In int16 elements, including the scales.
constexpr int GetInt16Stride(int num_columns) {
  return GetActivationStride(num_columns + CeilDiv(num_columns, kQuantGroupSize) * kInt16PerScale);
}

// In pairs. This is also the offset of element `k` within a micro-panel's column.
constexpr size_t GetMicroPanelSize(int k) {
  return static_cast<size_t>(k) / 2 * kMicroPanelColumns;
}

// A weight matrix is [outputs / 16][inputs / 2][16] pairs, zero-padded to whole panels.
inline int CountPanels(const Matrix& matrix) { return CeilDiv(matrix.num_outputs, kPanelColumns); }

// The scales and zero points of a matrix are [panels][groups][kPanelColumns].
inline size_t GetScaleIndex(const WeightFormat& format, size_t column, int group) {
  const int num_groups = CeilDiv(format.num_stored_inputs, format.group_size);
  return (column / kPanelColumns * num_groups + group) * kPanelColumns + column % kPanelColumns;
}

// Returns the first pair of `column`. Its pairs are kMicroPanelColumns apart.
template <typename Pair>
Pair* GetPackedColumn(const Matrix& matrix, int column) {
  return static_cast<Pair*>(matrix.data) +
         column / kMicroPanelColumns * GetMicroPanelSize(matrix.format.num_stored_inputs) +
         column % kMicroPanelColumns;
}

}  // namespace caravan::cpu
