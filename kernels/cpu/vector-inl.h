// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_VECTOR_INL_H_
#undef CARAVAN_KERNELS_CPU_VECTOR_INL_H_
#else
#define CARAVAN_KERNELS_CPU_VECTOR_INL_H_
#endif

#include <array>
#include <limits>
#include <numbers>

#include "base/dtype.h"
#include "hwy/highway.h"
#include "kernels/cpu/gemm/layout.h"

// A lambda in a micro-kernel must be inlined, or the vectors that it captures stay in memory.
#define CARAVAN_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, kMicroPanelColumns>;
using Uint32Tag = hn::RebindToUnsigned<FloatTag>;
using Int32Tag = hn::RebindToSigned<FloatTag>;
using FloatVec = hn::Vec<FloatTag>;
using Uint32Vec = hn::Vec<Uint32Tag>;
using Int32Vec = hn::Vec<Int32Tag>;

inline constexpr FloatTag kFloatTag;
inline constexpr Uint32Tag kUint32Tag;
inline constexpr Int32Tag kInt32Tag;
inline constexpr int kNumLanes = hn::MaxLanes(kFloatTag);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowestFloat = std::numeric_limits<float>::lowest();

HWY_INLINE FloatVec Broadcast(float value) { return hn::Set(kFloatTag, value); }
HWY_INLINE FloatVec Load(const float* source) { return hn::LoadU(kFloatTag, source); }
HWY_INLINE void Store(FloatVec values, float* output) { hn::StoreU(values, kFloatTag, output); }

// Requests exclusive ownership of the cache lines, so a later store does not stall on invalidating
// the copies of other cores.
template <typename Element>
HWY_INLINE void PrefetchForWrite(const Element* values, int num_elements) {
  for (int i = 0; i < num_elements; i += 64 / sizeof(Element)) {
#if HWY_ARCH_X86
    asm volatile("prefetchw %0" : : "m"(values[i]));  // Not among Highway's target features.
#else
    __builtin_prefetch(values + i, 1);
#endif
  }
}

HWY_INLINE float ReduceSum(FloatVec values) {
  return hn::GetLane(hn::SumOfLanes(kFloatTag, values));
}
HWY_INLINE float ReduceMax(FloatVec values) {
  return hn::GetLane(hn::MaxOfLanes(kFloatTag, values));
}
HWY_INLINE float ReduceMin(FloatVec values) {
  return hn::GetLane(hn::MinOfLanes(kFloatTag, values));
}

// Rounds to nearest even, and returns each bf16 in the low half of its lane.
HWY_INLINE Uint32Vec RoundToBf16(FloatVec values) {
  const Uint32Vec bits = hn::BitCast(kUint32Tag, values);
  const Uint32Vec is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kUint32Tag, 1));
  return hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(kUint32Tag, 0x7fff)), is_odd));
}

#if HWY_TARGET == HWY_AVX3
// Requires AVX-512 BF16.
HWY_INLINE void Store(FloatVec values, Bf16* output) {
  const hn::Rebind<uint16_t, FloatTag> bf16_tag;
  hn::Vec<decltype(bf16_tag)> bf16_values;
  asm("vcvtneps2bf16 %1, %0" : "=v"(bf16_values.raw) : "v"(values.raw));
  hn::StoreU(bf16_values, bf16_tag, reinterpret_cast<uint16_t*>(output));
}
#endif

// The even and the odd elements of a vector of pairs.
using FloatPairs = std::array<FloatVec, 2>;

HWY_INLINE FloatPairs LoadFloatPairs(const Bf16Pair* source) {
  const Uint32Vec pairs = hn::LoadU(kUint32Tag, source);
  return {hn::BitCast(kFloatTag, hn::ShiftLeft<16>(pairs)),
          hn::BitCast(kFloatTag, hn::And(pairs, hn::Set(kUint32Tag, 0xffff0000)))};
}

HWY_INLINE FloatPairs LoadFloatPairs(const Int8Pair* source) {
  const auto pairs = hn::PromoteTo(kInt32Tag, hn::LoadU(hn::Rebind<Int8Pair, FloatTag>(), source));
  return {hn::ConvertTo(kFloatTag, hn::ShiftRight<24>(hn::ShiftLeft<24>(pairs))),
          hn::ConvertTo(kFloatTag, hn::ShiftRight<8>(pairs))};
}

// The values are divided by kFp8ScaleFactor.
HWY_INLINE FloatPairs LoadFloatPairs(const Fp8Pair* source) {
  const hn::Rebind<int16_t, FloatTag> pair_tag;
  const auto pairs = hn::LoadU(pair_tag, reinterpret_cast<const int16_t*>(source));
  // Inserts a zero as the exponent's fifth bit, which turns each high byte into an fp16.
  const auto widen_high_bytes = [&](auto bytes) CARAVAN_INLINE_LAMBDA {
    const auto bits =
        hn::And(hn::ShiftRight<1>(bytes), hn::Set(pair_tag, static_cast<int16_t>(0xbf80)));
    return hn::PromoteTo(kFloatTag, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits));
  };
  return {widen_high_bytes(hn::ShiftLeft<8>(pairs)), widen_high_bytes(pairs)};
}

// 2^x for x <= 127. `coefficients` define a polynomial approximation on [-0.5, 0.5], highest degree
// first and without the constant term, 1. Returns exactly 1 at 0, 0 below -125, and NaN for NaN.
template <size_t kDegree>
HWY_INLINE FloatVec Exp2(FloatVec x, const std::array<float, kDegree>& coefficients) {
  // Adding `rounding_bias` rounds `x` to an integer, and leaves that integer's biased exponent in
  // the low bits.
  const FloatVec rounding_bias = Broadcast(0x1.8p23F + 127);
  const FloatVec biased_integer = hn::Add(x, rounding_bias);
  const FloatVec fraction = hn::Sub(x, hn::Sub(biased_integer, rounding_bias));
  FloatVec sum = Broadcast(coefficients[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < kDegree; ++i) sum = hn::MulAdd(sum, fraction, Broadcast(coefficients[i]));
  sum = hn::MulAdd(sum, fraction, Broadcast(1));
  const FloatVec power_of_two =
      hn::BitCast(kFloatTag, hn::ShiftLeft<23>(hn::BitCast(kUint32Tag, biased_integer)));
  return hn::IfThenZeroElse(hn::Lt(x, Broadcast(-125)), hn::Mul(sum, power_of_two));
}

// A Taylor polynomial with a relative error below 4e-6.
HWY_INLINE FloatVec Exp2(FloatVec x) {
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  constexpr float kLn2Squared = kLn2 * kLn2;
  return Exp2(x, std::array{kLn2Squared * kLn2Squared * kLn2 / 120, kLn2Squared * kLn2Squared / 24,
                            kLn2Squared * kLn2 / 6, kLn2Squared / 2, kLn2});
}

// A minimax polynomial with a relative error below 1.1e-4, far less than bf16's rounding error.
HWY_INLINE FloatVec FastExp2(FloatVec x) {
  return Exp2(x, std::array{0.05500903F, 0.24221125F, 0.69328295F});
}

// e^x for x <= 88.
HWY_INLINE FloatVec Exp(FloatVec x) {
  return Exp2(hn::Mul(x, Broadcast(std::numbers::log2e_v<float>)));
}

// `num_elements` must be a multiple of kNumLanes, here and in every loop over a padded row.
HWY_INLINE float ReduceMax(const float* values, int num_elements) {
  FloatVec lane_maxima = Broadcast(-kInfinity);
  for (int i = 0; i < num_elements; i += kNumLanes)
    lane_maxima = hn::Max(lane_maxima, Load(values + i));
  return ReduceMax(lane_maxima);
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
