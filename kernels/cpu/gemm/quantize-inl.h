// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_GEMM_QUANTIZE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_GEMM_QUANTIZE_INL_H_
#undef CARAVAN_KERNELS_CPU_GEMM_QUANTIZE_INL_H_
#else
#define CARAVAN_KERNELS_CPU_GEMM_QUANTIZE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// Symmetric quantization of floats to integers and a scale. The scale is NaN if any value is not
// finite.
//
// A dot product is at most the product of its operands' L2 norms. Within one quantization group,
// the norm of a left operand's row is below 2^15 and that of a packed column is below 2^16, so the
// int32 accumulators cannot overflow.

// The initial value of a sum of squares, which keeps the sum out of the subnormal range.
inline constexpr float kMinSumOfSquares = 1e-30F;

HWY_INLINE float ComputeSumOfSquares(const float* values, int num_values) {
  FloatVec sum_of_squares = Broadcast(kMinSumOfSquares);
  for (int i = 0; i < num_values; i += kNumLanes) {
    sum_of_squares = hn::MulAdd(Load(values + i), Load(values + i), sum_of_squares);
  }
  return ReduceSum(sum_of_squares);
}

// Returns NaN if any value is not finite.
HWY_INLINE float ComputeAbsMax(const float* values, int num_values) {
  FloatVec abs_maxima = Broadcast(1e-30F);
  FloatVec zero_or_nan = hn::Zero(kFloatTag);
  for (int i = 0; i < num_values; i += kNumLanes) {
    abs_maxima = hn::Max(abs_maxima, hn::Abs(Load(values + i)));
    zero_or_nan = hn::MulAdd(Load(values + i), hn::Zero(kFloatTag), zero_or_nan);
  }
  return ReduceMax(abs_maxima) + ReduceSum(zero_or_nan);
}

// Returns the smallest power of two for which norm / scale < 2^15, with a margin for rounding.
HWY_INLINE float ComputeInt16Scale(float norm) {
  constexpr uint32_t kExponentMask = 0x7f800000;
  const float power_of_two =
      std::bit_cast<float>(std::bit_cast<uint32_t>(1.001F * norm) & kExponentMask);
  return std::isfinite(power_of_two) ? power_of_two * 0x1p-14F : NAN;
}

template <typename Integer>
HWY_INLINE void QuantizeValues(const float* values, int num_values, float scale, Integer* output) {
  const FloatVec inverse_scale = Broadcast(1 / scale);
  const hn::Rebind<Integer, FloatTag> integer_tag;
  for (int i = 0; i < num_values; i += kNumLanes) {
    const Int32Vec rounded_values = hn::NearestInt(hn::Mul(Load(values + i), inverse_scale));
    hn::StoreU(hn::DemoteTo(integer_tag, rounded_values), integer_tag, output + i);
  }
}

// Writes one quantization group of a left operand, followed by its scale.
HWY_INLINE void QuantizeGroup(const float* values, int num_values, float sum_of_squares,
                              int16_t* output) {
  const float scale = ComputeInt16Scale(std::sqrt(sum_of_squares));
  QuantizeValues(values, num_values, scale, output);
  std::memcpy(output + num_values, &scale, sizeof(scale));
}

inline void QuantizeRow(const float* values, int num_values, int16_t* output) {
  for (int offset = 0; offset < num_values;
       offset += kQuantGroupSize, output += kQuantGroupStride) {
    const int group_size = std::min(kQuantGroupSize, num_values - offset);
    QuantizeGroup(values + offset, group_size, ComputeSumOfSquares(values + offset, group_size),
                  output);
  }
}

// Writes one column of a micro-panel, which is an output channel's weights or a token's key, and
// returns its scale. `values` is zero-padded to a multiple of kNumLanes.
template <typename Pair>
HWY_INLINE float QuantizeColumn(const float* values, int num_values, Pair* column) {
  const float abs_max = ComputeAbsMax(values, num_values);
  float scale = abs_max / 127;
  if constexpr (std::is_same_v<Pair, Int16Pair>) {
    float max_sum_of_squares = 0;
    for (int offset = 0; offset < num_values; offset += kQuantGroupSize) {
      max_sum_of_squares = std::max(
          max_sum_of_squares,
          ComputeSumOfSquares(values + offset, std::min(kQuantGroupSize, num_values - offset)));
    }
    scale = ComputeInt16Scale(std::max(abs_max, std::sqrt(max_sum_of_squares) / 2));
  }
  std::array<PairElement<Pair>, kQuantGroupSize> quantized_values;
  for (int offset = 0; offset < num_values; offset += kQuantGroupSize) {
    const int group_size = std::min(kQuantGroupSize, num_values - offset);
    QuantizeValues(values + offset, group_size, scale, quantized_values.data());
    for (int i = 0; i < group_size; i += 2) {
      std::memcpy(column + GetMicroPanelSize(offset + i), &quantized_values[i], sizeof(Pair));
    }
  }
  return scale;
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
