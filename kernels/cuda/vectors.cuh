#pragma once

#include "kernels/cuda/primitives.cuh"

// Vectorized loads, stores and conversions.

namespace caravan::cuda {

inline constexpr float kLog2E = 1.44269504F;

// Four consecutive elements, aligned to their total size.
struct alignas(16) Vec4 {
  __device__ Vec4 operator*(float factor) const {
    return {
        {elements[0] * factor, elements[1] * factor, elements[2] * factor, elements[3] * factor}};
  }

  __device__ Vec4 operator+(const Vec4& addend) const {
    Vec4 sum = addend;
    for (int i = 0; i < 4; ++i) sum.elements[i] += elements[i];
    return sum;
  }

  float elements[4];
};

__device__ __forceinline__ Vec4 LoadVec4(const float* source) {
  return *reinterpret_cast<const Vec4*>(source);
}

__device__ __forceinline__ Vec4 UnpackBf16(uint2 pairs) {
  return {{__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xffff0000),
           __uint_as_float(pairs.y << 16), __uint_as_float(pairs.y & 0xffff0000)}};
}

__device__ __forceinline__ uint2 PackBf16(const Vec4& vec) {
  return {PackBf16(vec.elements[0], vec.elements[1]), PackBf16(vec.elements[2], vec.elements[3])};
}

__device__ __forceinline__ Vec4 LoadVec4(const Bf16* source) {
  return UnpackBf16(*reinterpret_cast<const uint2*>(source));
}

// Exact, and several times faster than a conversion: each byte goes into the low bits of 2^23.
__device__ __forceinline__ Vec4 ConvertInt8ToFloats(uint32_t packed_bytes) {
  Vec4 vec;
  for (int i = 0; i < 4; ++i) {
    vec.elements[i] =
        __uint_as_float(__byte_perm(packed_bytes ^ 0x80808080, 0x4b000000, 0x7440 + i)) -
        (0x1p23F + 128);
  }
  return vec;
}

__device__ __forceinline__ Vec4 LoadVec4(const int8_t* source) {
  return ConvertInt8ToFloats(*reinterpret_cast<const uint32_t*>(source));
}

// NaN becomes -127.
__device__ __forceinline__ int8_t RoundToInt8(float value) {
  return static_cast<int8_t>(static_cast<int>(rintf(fmaxf(value, -127))));
}

__device__ __forceinline__ void StoreVec4(const Vec4& vec, float* destination) {
  *reinterpret_cast<Vec4*>(destination) = vec;
}

__device__ __forceinline__ void StoreVec4(const Vec4& vec, Bf16* destination) {
  *reinterpret_cast<uint2*>(destination) = PackBf16(vec);
}

__device__ __forceinline__ void StoreVec4(const Vec4& vec, Fp8* destination) {
  *reinterpret_cast<uint32_t*>(destination) =
      PackFp8(vec.elements[0], vec.elements[1]) | PackFp8(vec.elements[2], vec.elements[3]) << 16;
}

// The initial absolute maximum, so that the inverse of a scale is finite.
inline constexpr float kMinAbsMax = 1e-30F;

// Infinite if `value` is not finite.
__device__ __forceinline__ float UpdateAbsMax(float value, float abs_max) {
  return fabsf(value) < INFINITY ? fmaxf(abs_max, fabsf(value)) : INFINITY;
}

__device__ __forceinline__ float UpdateAbsMax(const Vec4& vec, float abs_max) {
  for (const float value : vec.elements) abs_max = UpdateAbsMax(value, abs_max);
  return abs_max;
}

__device__ __forceinline__ float ComputeInt8Scale(float abs_max) {
  return abs_max < INFINITY ? abs_max / 127 : NAN;
}

__device__ __forceinline__ float ComputeSilu(float gate) {
  return gate / (1 + Exp2(-kLog2E * gate));
}

}  // namespace caravan::cuda
