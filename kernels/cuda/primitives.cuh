#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "base/dtype.h"

// The device primitives that are not CUDA built-ins. ptx.cuh defines them for a GPU, and the
// tests' emulation defines them for a CPU.

namespace caravan::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullMask = 0xffffffff;

// Aligned to 16 bytes.
__device__ void* GetDynamicSharedMemory();

// Within two ulp. Exactly 1 for 0, and 0 for minus infinity.
__device__ float Exp2(float exponent);

// Rounds both values to bf16. `low_value` is stored at the lower address.
__device__ uint32_t PackBf16(float low_value, float high_value);

// Rounds both values to FP8 as ToFp8 does, except that a NaN may remain a NaN. `low_value` is in
// the lowest byte, and the upper half is zero.
__device__ uint32_t PackFp8(float low_value, float high_value);

// a * b + c for each half's bf16, rounded once. Subnormals are not flushed to zero.
__device__ uint32_t FmaBf16Pairs(uint32_t a, uint32_t b, uint32_t c);

// Starts to fill 16 aligned bytes of shared memory from `global_address` or, unless `is_valid`,
// with zeros.
__device__ void CopyAsync(void* shared_address, const void* global_address, bool is_valid);

// Commits a group of this thread's copies since the last call.
__device__ void CommitAsyncCopies();

// Waits for all but the thread's newest kMaxPendingGroups groups. Other threads see the data after
// a barrier.
template <int kMaxPendingGroups>
__device__ void WaitForAsyncCopies();

// Reads 16 aligned bytes that no kernel of the step writes, without allocating in the L1 cache.
__device__ uint4 LoadStreaming(const void* global_address);

// Prefetches the 128-byte line that contains `global_address`.
__device__ void PrefetchToL2(const void* global_address);

// Programmatic dependent launch (PDL), from compute capability 9.0: a kernel from LaunchWithPdl may
// start once every block of the previous kernel has called TriggerDependentLaunch. Until
// GridDependencySync it may read weights and the DeviceStep, and access no other memory. At least
// one block must call GridDependencySync, or the next kernel would not wait for the earlier
// kernels either.
__device__ void TriggerDependentLaunch();
__device__ void GridDependencySync();

// The ldmatrix and MMA primitives are warp-wide. A warp stores an 8 x 8 matrix as a fragment: lane
// l has columns 2 * (l % 4) and the next of row l / 4, in one register if they are bf16.

// Loads four fragments. Lane l points at row l % 8 of matrix l / 8, in shared memory.
__device__ void LdMatrixX4(const Bf16* row, uint32_t (&fragments)[4]);
__device__ void LdMatrixX4Trans(const Bf16* row, uint32_t (&fragments)[4]);

// sum [16 x 8] += a [16 x 16] * transpose(b [8 x 16]). The fragments of `a` are its top left,
// bottom left, top right and bottom right; those of `sum` are its top and bottom.
__device__ void MmaM16N8K16(const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right,
                            float (&sum)[4]);

template <typename T>
__device__ __forceinline__ T& GetSharedMemoryAs() {
  return *static_cast<T*>(GetDynamicSharedMemory());
}

__device__ __forceinline__ int GetLaneId() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int GetWarpId() { return threadIdx.x / kWarpSize; }

// For a kernel with no prologue before GridDependencySync.
__device__ __forceinline__ void TriggerAndSyncGrid() {
  TriggerDependentLaunch();
  GridDependencySync();
}

struct LaunchConfig {
  dim3 grid;
  int num_threads;
  size_t shared_bytes = 0;
  bool uses_pdl = false;
};

template <typename... Parameters, typename... Arguments>
cudaError_t LaunchKernel(cudaStream_t stream, LaunchConfig launch_config,
                         void (*kernel)(Parameters...), Arguments... arguments) {
  cudaLaunchAttribute pdl_attribute = {};
  pdl_attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl_attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = launch_config.grid;
  config.blockDim = dim3(launch_config.num_threads);
  config.dynamicSmemBytes = launch_config.shared_bytes;
  config.stream = stream;
  config.attrs = &pdl_attribute;
  config.numAttrs = launch_config.uses_pdl ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Only for a kernel that follows another kernel, not a copy. Only code that was compiled for 9.0 or
// newer has GridDependencySync, whatever GPU it runs on.
template <typename... Parameters, typename... Arguments>
cudaError_t LaunchWithPdl(cudaStream_t stream, LaunchConfig launch_config,
                          void (*kernel)(Parameters...), Arguments... arguments) {
  cudaFuncAttributes attributes = {};
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel); error != cudaSuccess) {
    return error;
  }
  launch_config.uses_pdl = attributes.ptxVersion >= 90;
  return LaunchKernel(stream, launch_config, kernel, arguments...);
}

}  // namespace caravan::cuda

#ifdef __CUDACC__
#include "kernels/cuda/ptx.cuh"
#endif
