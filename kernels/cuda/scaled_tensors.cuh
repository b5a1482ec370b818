#pragma once

#include "kernels/cuda/reductions.cuh"
#include "kernels/cuda/scaled_tensors.h"
#include "kernels/cuda/vectors.cuh"

namespace caravan::cuda {

__device__ __forceinline__ Vec4 LoadProduct(const GemmProduct& product, int row, int column) {
  Vec4 values = LoadVec4(product.values.GetRow(row) + column);
  if (product.row_scales == nullptr) return values;
  const Vec4 scales = LoadVec4(product.column_scales + column) * product.row_scales[row];
  for (int i = 0; i < 4; ++i) values.elements[i] *= scales.elements[i];
  return values;
}

// The thread block quantizes row blockIdx.x. Thread t reads the four columns from 4 * t of every
// 4 * kNumThreads, so it may have stored them itself. `abs_max` is their maximum from UpdateAbsMax,
// before or after they were rounded to bf16. A row with a non-finite value gets a NaN scale.
template <int kNumThreads>
__device__ __forceinline__ void QuantizeRowToFp8(Tensor<Bf16> input, float abs_max,
                                                 Fp8Tensor output) {
  abs_max = BlockReduce(abs_max, Max(), GetSharedMemoryAs<float[kNumThreads / kWarpSize]>());
  abs_max = __uint_as_float(PackBf16(0, abs_max));
  if (threadIdx.x == 0) output.scales[blockIdx.x] = abs_max < INFINITY ? abs_max / kMaxFp8 : NAN;
  const float inverse_scale = kMaxFp8 / abs_max;
#pragma unroll 4
  for (int column = 4 * threadIdx.x; column < output.codes.stride; column += 4 * kNumThreads) {
    const Vec4 values =
        column < input.num_columns ? LoadVec4(input.GetRow(blockIdx.x) + column) : Vec4{};
    StoreVec4(values * inverse_scale, output.codes.GetRow(blockIdx.x) + column);
  }
}

}  // namespace caravan::cuda
