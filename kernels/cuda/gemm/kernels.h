#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/gemm/weight_layout.h"
#include "kernels/cuda/scaled_tensors.h"

namespace caravan::cuda {

struct GemmArgs {
  Tensor<Bf16> input;
  Matrix weights;
  Epilogue epilogue;
  void* output;  // Bf16 for kSwiGlu, otherwise float.
  int output_stride;
  GatedBias bias;  // Only for kSwiGlu.
  // Whether the dispatcher's FP8 buffer already has the quantized `input`.
  bool has_fp8_input = false;
};

// The skinny GEMM reads the weights once per group of this many rows. It ignores `input_indices`.
inline constexpr int kSkinnyGemmRows = 16;
cudaError_t RunSkinnyGemm(cudaStream_t stream, const GemmArgs& args);

// The rows of the bf16 matrix have no padding.
cudaError_t DequantizeToBf16(cudaStream_t stream, const Matrix& source, Bf16* destination);

// Column i of `output` becomes column `indices[i]` of `input`, or zero if that index is negative.
cudaError_t GatherColumns(cudaStream_t stream, Tensor<Bf16> input, const int32_t* indices,
                          Tensor<Bf16> output);

cudaError_t QuantizeToFp8(cudaStream_t stream, Tensor<Bf16> input, Fp8Tensor output);

// Stores the scaled product in `output` or, if `accumulates`, adds it.
cudaError_t ScaleProduct(cudaStream_t stream, GemmProduct product, bool accumulates,
                         Fp32Tensor output);

}  // namespace caravan::cuda
