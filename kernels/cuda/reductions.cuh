#pragma once

#include "kernels/cuda/primitives.cuh"

// Reductions across lanes, warps and thread blocks. Their order is fixed, so they are
// deterministic.

namespace caravan::cuda {

// The type of CUDA's 64-bit atomics and shuffles.
using Uint64 = unsigned long long;

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ Uint64 operator()(Uint64 a, Uint64 b) const { return a > b ? a : b; }
};

struct Min {
  __device__ float operator()(float a, float b) const { return fminf(a, b); }
};

// Over each group of kNumLanes consecutive lanes, all of which get the result.
template <int kNumLanes = kWarpSize, typename T, typename Combine>
__device__ __forceinline__ T WarpReduce(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kNumLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

// Every thread gets the result. `scratch` is in shared memory, and may be reused on return.
template <typename T, typename Combine, int kNumWarps>
__device__ __forceinline__ T BlockReduce(T value, Combine combine, T (&scratch)[kNumWarps]) {
  value = WarpReduce(value, combine);
  if (GetLaneId() == 0) scratch[GetWarpId()] = value;
  __syncthreads();
  value = scratch[0];
#pragma unroll
  for (int warp = 1; warp < kNumWarps; ++warp) value = combine(value, scratch[warp]);
  __syncthreads();
  return value;
}

struct PrefixSum {
  Uint64 exclusive;  // The sum over the threads with a lower index.
  Uint64 total;
};

template <int kNumWarps>
__device__ __forceinline__ PrefixSum BlockScan(Uint64 value, Uint64 (&scratch)[kNumWarps]) {
  PrefixSum sum = {0, value};
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Uint64 peer_total = __shfl_xor_sync(kFullMask, sum.total, distance);
    if (GetLaneId() & distance) sum.exclusive += peer_total;
    sum.total += peer_total;
  }
  if (GetLaneId() == 0) scratch[GetWarpId()] = sum.total;
  __syncthreads();
  sum.total = 0;
#pragma unroll
  for (int warp = 0; warp < kNumWarps; ++warp) {
    if (warp < GetWarpId()) sum.exclusive += scratch[warp];
    sum.total += scratch[warp];
  }
  __syncthreads();
  return sum;
}

// For all threads of `num_blocks` thread blocks. Returns true in the last block to arrive, which
// then reads the other blocks' stores with __ldcg, and resets `counter`. `is_last_block` is in
// shared memory.
__device__ __forceinline__ bool ArriveAtCounter(int& counter, int num_blocks, bool& is_last_block) {
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last_block = atomicAdd(&counter, 1) == num_blocks - 1;
    if (is_last_block) counter = 0;
    __threadfence();
  }
  __syncthreads();
  return is_last_block;
}

}  // namespace caravan::cuda
