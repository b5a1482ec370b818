// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_RMS_NORM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_RMS_NORM_INL_H_
#undef CARAVAN_KERNELS_CPU_RMS_NORM_INL_H_
#else
#define CARAVAN_KERNELS_CPU_RMS_NORM_INL_H_
#endif

#include <cmath>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

template <typename Output>
void ApplyRmsNormToRow(const float* input, const float* weight, int num_columns, float epsilon,
                       Output* output) {
  PrefetchForWrite(output, num_columns);
  FloatVec sum_of_squares = hn::Zero(kFloatTag);
  for (int i = 0; i < num_columns; i += kNumLanes) {
    sum_of_squares = hn::MulAdd(Load(input + i), Load(input + i), sum_of_squares);
  }
  const FloatVec scale =
      Broadcast(1 / std::sqrt(ReduceSum(sum_of_squares) / num_columns + epsilon));
  for (int i = 0; i < num_columns; i += kNumLanes) {
    Store(hn::Mul(hn::Mul(Load(input + i), scale), Load(weight + i)), output + i);
  }
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
