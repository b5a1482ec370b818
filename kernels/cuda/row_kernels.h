#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/device_step.h"
#include "kernels/cuda/scaled_tensors.h"
#include "kernels/tensor.h"

// Launchers of the kernels that process each token independently. kernels/ops.h describes the
// operations. Unless an `fp8_output` is empty, it receives a quantized copy of `output`.

namespace caravan::cuda {

// `previous_tokens` has the samples of the previous step.
cudaError_t EmbedTokens(cudaStream_t stream, const DeviceStep& step, const TokenId* previous_tokens,
                        const Matrix& table, TokenId first_token, float scale, Fp32Tensor output);

// If there are `source_rows`, row i of `output` comes from row `source_rows[i]` of `input`.
cudaError_t ApplyRmsNorm(cudaStream_t stream, Fp32Tensor input, const int* source_rows,
                         const float* weight, float epsilon, Tensor<Bf16> output,
                         Fp8Tensor fp8_output);

// A row of `gate_up` is the gate projections and then the up projections. Its row scales may alias
// those of `fp8_output`.
cudaError_t ApplySwiGlu(cudaStream_t stream, GemmProduct gate_up, GatedBias bias,
                        Tensor<Bf16> output, Fp8Tensor fp8_output);

cudaError_t AddBias(cudaStream_t stream, const float* bias, Fp32Tensor values);

// `row_bytes` is a multiple of 16.
cudaError_t GatherRows(cudaStream_t stream, const DeviceStep& step, void* data, int row_bytes);

}  // namespace caravan::cuda
