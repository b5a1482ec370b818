#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "base/dtype.h"

// A test kernel for each primitive. The pointers are to device memory.

namespace caravan::cuda {

struct LaneRegisters {
  uint32_t fragments[4];  // The output of ldmatrix, or the A operand of mma.
  uint32_t b[2];
  float sum[4];
};

// The next four functions launch one warp.
cudaError_t RunExp2(cudaStream_t stream, float* values);
cudaError_t RunPackBf16(cudaStream_t stream, const float* pairs, Bf16* output);
cudaError_t RunMmaM16N8K16(cudaStream_t stream, LaneRegisters* lanes);

// Lane l points at row `l * 5 % 32` of `rows` [32][8].
cudaError_t RunLdMatrixX4(cudaStream_t stream, const Bf16* rows, bool is_transposed,
                          LaneRegisters* lanes);

// Reverses the order of 64 Vec4s, and loads every third one as zeros.
cudaError_t RunCopyAsync(cudaStream_t stream, float* vectors);

// `num_values` is a multiple of 128.
cudaError_t RunPackFp8(cudaStream_t stream, const float* values, int num_values, Fp8* output);

// Reads 512 bytes with LoadStreaming, and calls ConvertCodes for every 8 of them. Row i of
// `output` [256][512] has the results for a `zero_point` of i.
cudaError_t RunConvertWeights(cudaStream_t stream, DType dtype, const uint8_t* codes, Bf16* output);

// Launches slow kernels with PDL, each of which adds 1 to all 32 `counters`.
cudaError_t RunPdlKernels(cudaStream_t stream, int num_kernels, float* counters);

// Each of 128 threads replaces its value with the sum of its four lanes plus the block's maximum.
cudaError_t RunReductions(cudaStream_t stream, float* values);

}  // namespace caravan::cuda
