// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_RUNTIME_BENCHMARK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_RUNTIME_BENCHMARK_INL_H_
#undef CARAVAN_KERNELS_CPU_RUNTIME_BENCHMARK_INL_H_
#else
#define CARAVAN_KERNELS_CPU_RUNTIME_BENCHMARK_INL_H_
#endif

#include <array>
#include <span>
#include <type_traits>

#include "kernels/cpu/gemm/byte_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// Forces the compiler to assume that `value` is read and modified.
HWY_INLINE void DoNotOptimize(auto& value) { asm volatile("" : "+m"(value)); }

// Reads four sequential streams, which keep more loads in flight than one does. Returns the number
// of bytes read.
inline int64_t ReadBuffer(std::span<const uint32_t> buffer) {
  const size_t stream_size = buffer.size() / 4;
  Uint32Vec combined_bits = hn::Zero(kUint32Tag);
  for (size_t i = 0; i < stream_size; i += kNumLanes) {
#pragma GCC unroll 4
    for (int stream = 0; stream < 4; ++stream) {
      combined_bits =
          hn::Or(combined_bits, hn::LoadU(kUint32Tag, &buffer[stream * stream_size + i]));
    }
  }
  uint32_t reduced_bits = hn::GetLane(hn::MaxOfLanes(kUint32Tag, combined_bits));
  DoNotOptimize(reduced_bits);
  return buffer.size_bytes();
}

// Each overload executes the multiply-add instruction that the GEMM uses for `Lhs`.
template <typename Lhs>
HWY_INLINE Int32Vec RunMulAdd(Int32Vec sum, Int32Vec factor) {
  return MulAddInt16(hn::BitCast(kInt16Tag, sum), hn::BitCast(kInt16Tag, factor), sum);
}

template <typename Lhs>
HWY_INLINE FloatVec RunMulAdd(FloatVec sum, FloatVec factor) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (std::is_same_v<Lhs, Bf16>) {
    return MulAddBf16(hn::BitCast(kUint32Tag, factor), hn::BitCast(kUint32Tag, factor), sum);
  }
#endif
  return hn::MulAdd(sum, factor, factor);
}

// Twelve independent dependency chains hide the instruction latency, and fit in the registers of
// every target. Returns the number of arithmetic operations executed, for operands of type `Lhs`.
template <typename Lhs>
int64_t RunMulAddChains(auto tag, auto run_mul_add) {
  constexpr int kNumIterations = 65536;
  constexpr int kNumChains = 12;
  auto factor = hn::Zero(tag);
  DoNotOptimize(factor);
  std::array<decltype(factor), kNumChains> sums;
#pragma GCC unroll 12
  for (int i = 0; i < kNumChains; ++i) sums[i] = hn::Set(tag, i);
  for (int iteration = 0; iteration < kNumIterations; ++iteration) {
#pragma GCC unroll 12
    for (int i = 0; i < kNumChains; ++i) sums[i] = run_mul_add(sums[i], factor);
  }
#pragma GCC unroll 12
  for (int i = 0; i < kNumChains; ++i) {
    auto sum = sums[i];
    DoNotOptimize(sum);
  }
  return int64_t{2} * kNumIterations * kNumChains * sizeof(FloatVec) / sizeof(Lhs);
}

template <typename Lhs>
int64_t RunPeakMulAdds() {
  return RunMulAddChains<Lhs>(AccumulatorTag<Lhs>(),
                              [](auto sum, auto factor)
                                  CARAVAN_INLINE_LAMBDA { return RunMulAdd<Lhs>(sum, factor); });
}

template <ByteProduct kProduct>
int64_t RunPeakByteProducts() {
  using Sum = std::conditional_t<kProduct == ByteProduct::kInt16Pairs, int16_t, int32_t>;
  return RunMulAddChains<int8_t>(
      hn::Repartition<Sum, FloatTag>(), [](auto sum, auto factor) CARAVAN_INLINE_LAMBDA {
        return MulAddBytes<kProduct>(hn::BitCast(kInt16Tag, sum), hn::BitCast(kUint32Tag, factor),
                                     sum);
      });
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
