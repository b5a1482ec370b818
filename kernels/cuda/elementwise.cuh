#pragma once

#include "base/numbers.h"
#include "kernels/cuda/vectors.cuh"

// The grid of a kernel with one thread for each four columns of each row. The row is blockIdx.x.

namespace caravan::cuda {

inline constexpr int kElementwiseThreads = 256;

inline LaunchConfig MakeElementwiseConfig(int num_rows, int num_columns) {
  return {dim3(num_rows, CeilDiv(num_columns, 4 * kElementwiseThreads)), kElementwiseThreads};
}

// One thread block for each row instead, with the shared memory that BlockReduce needs for floats.
inline LaunchConfig MakeRowConfig(int num_rows, int num_threads) {
  return {dim3(num_rows), num_threads, num_threads / kWarpSize * sizeof(float)};
}

__device__ __forceinline__ int GetThreadColumn() {
  return 4 * (blockIdx.y * kElementwiseThreads + threadIdx.x);
}

}  // namespace caravan::cuda
