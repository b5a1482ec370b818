// Highway includes this file once for each target; the guard toggles to allow that.
#if defined(CARAVAN_KERNELS_CPU_GEMM_BYTE_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CARAVAN_KERNELS_CPU_GEMM_BYTE_PRODUCTS_INL_H_
#undef CARAVAN_KERNELS_CPU_GEMM_BYTE_PRODUCTS_INL_H_
#else
#define CARAVAN_KERNELS_CPU_GEMM_BYTE_PRODUCTS_INL_H_
#endif

#include "kernels/cpu/gemm/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace caravan::cpu::HWY_NAMESPACE {

// The integer multiply-add instructions that Highway 1.0 lacks.

enum class ByteProduct {
  kInt16Pairs,  // x86's pmaddubsw. It would saturate with int8 weights.
  kDotProduct,  // AVX-512's vpdpbusd, or Arm's sdot.
  kPortable,    // The dot product in 32-bit arithmetic.
};

inline constexpr bool kIsX86Simd =
    HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SSE4;

// For a CPU without a dot product instruction.
inline constexpr ByteProduct kBaselineByteProduct =
    kIsX86Simd ? ByteProduct::kInt16Pairs : ByteProduct::kPortable;

// MulAddBytes subtracts this from each weight, because sdot's operands are both signed.
constexpr int GetImplicitZeroPoint(ByteProduct product) {
  return product == ByteProduct::kDotProduct && !kIsX86Simd ? 128 : 0;
}

// Sign-extends field `kIndex` of each lane, which has fields of kBits bits.
template <int kBits, int kIndex>
HWY_INLINE Int32Vec ExtractSignedField(auto lanes) {
  const auto shifted = hn::ShiftLeft<32 - kBits*(kIndex + 1)>(hn::BitCast(kUint32Tag, lanes));
  return hn::ShiftRight<32 - kBits>(hn::BitCast(kInt32Tag, shifted));
}

// Adds the two products of each lane's int16 halves to that lane of `sum`.
HWY_INLINE Int32Vec MulAddPairs(Int16Vec lhs, Int16Vec rhs, Int32Vec sum) {
  if constexpr (kIsX86Simd) return MulAddInt16(lhs, rhs, sum);
  sum = hn::Add(sum, hn::Mul(ExtractSignedField<16, 0>(lhs), ExtractSignedField<16, 0>(rhs)));
  return hn::Add(sum, hn::Mul(ExtractSignedField<16, 1>(lhs), ExtractSignedField<16, 1>(rhs)));
}

template <int kIndex>
HWY_INLINE Int32Vec MultiplyByte(Int16Vec weights, Uint32Vec activations) {
  return hn::Mul(hn::And(ExtractSignedField<8, kIndex>(weights), hn::Set(kInt32Tag, 0xff)),
                 ExtractSignedField<8, kIndex>(activations));
}

// Multiplies unsigned `weights` by signed `activations`, byte by byte. Each lane of `sum`, which is
// int16 for kInt16Pairs and otherwise int32, gains the products of its own bytes.
template <ByteProduct kProduct, typename SumVec>
HWY_INLINE SumVec MulAddBytes(Int16Vec weights, Uint32Vec activations, SumVec sum) {
  if constexpr (kProduct == ByteProduct::kPortable) {
    sum = hn::Add(
        hn::Add(sum, hn::Add(MultiplyByte<0>(weights, activations),
                             MultiplyByte<1>(weights, activations))),
        hn::Add(MultiplyByte<2>(weights, activations), MultiplyByte<3>(weights, activations)));
  } else if constexpr (kProduct == ByteProduct::kInt16Pairs) {
#if HWY_TARGET == HWY_AVX3
    sum = hn::Add(sum, Int16Vec{_mm512_maddubs_epi16(weights.raw, activations.raw)});
#elif HWY_TARGET == HWY_AVX2
    sum = hn::Add(sum, Int16Vec{_mm256_maddubs_epi16(weights.raw, activations.raw)});
#elif HWY_TARGET == HWY_SSE4
    sum = hn::Add(sum, Int16Vec{_mm_maddubs_epi16(weights.raw, activations.raw)});
#endif
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SSE4
    asm("" : "+v"(sum.raw));  // Prevents reassociation of the additions, which spills registers.
#endif
  } else {
    static_assert(kProduct == ByteProduct::kDotProduct);
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(activations.raw));
#elif HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64
    const Int16Vec signed_weights =
        hn::Xor(weights, hn::Set(kInt16Tag, static_cast<int16_t>(0x8080)));
    asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(signed_weights.raw), "w"(activations.raw));
#endif
  }
  return sum;
}

// Returns `pointer`, which the compiler can then no longer relate to other loads and stores.
template <typename T>
HWY_INLINE T* HidePointer(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

}  // namespace caravan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
