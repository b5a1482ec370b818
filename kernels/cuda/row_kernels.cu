#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/gemm/weight_conversion.cuh"
#include "kernels/cuda/row_kernels.h"
#include "kernels/cuda/scaled_tensors.cuh"

namespace caravan::cuda {
namespace {

__device__ __forceinline__ Vec4 LoadEmbedding(const Matrix& table, int row, int column) {
  if (table.format.dtype == DType::kBf16) {
    return LoadVec4(reinterpret_cast<const Bf16*>(GetWeightRow(table, row)) + column);
  }
  const int k = column / 8 * 8;
  const EightWeights weights = table.format.dtype == DType::kInt8
                                   ? DequantizeWeights<DType::kInt8>(table, row, k)
                                   : DequantizeWeights<DType::kFp8>(table, row, k);
  if (column == k) return weights.low;
  return weights.high;
}

__global__ void EmbedKernel(const StepToken* tokens, const TokenId* previous_tokens, Matrix table,
                            TokenId first_token, float scale, Fp32Tensor output) {
  TriggerDependentLaunch();
  const int column = GetThreadColumn();
  if (column >= output.num_columns) return;
  TokenId token = tokens[blockIdx.x].token;
  if (token < 0) token = previous_tokens[~token];
  // kNoToken gives zeros too. Its request has failed, so this token's result is unused.
  Vec4 values = {};
  if (const int row = token - first_token; row >= 0 && row < table.num_outputs) {
    values = LoadEmbedding(table, row, column);
  }
  StoreVec4(values * scale, output.GetRow(blockIdx.x) + column);
}

using NormScratch = float[kElementwiseThreads / kWarpSize];

__global__ void RmsNormKernel(Fp32Tensor input, const int* source_rows,
                              const float* __restrict__ weight, float epsilon, Tensor<Bf16> output,
                              Fp8Tensor fp8_output) {
  constexpr int kColumnStep = 4 * kElementwiseThreads;
  const float* const row =
      input.GetRow(source_rows == nullptr ? blockIdx.x : source_rows[blockIdx.x]);
  TriggerDependentLaunch();
  if (const int column = 32 * threadIdx.x; blockIdx.x == 0 && column < input.num_columns) {
    PrefetchToL2(weight + column);
  }
  GridDependencySync();
  float sum_of_squares = 0;
#pragma unroll 4
  for (int column = GetThreadColumn(); column < input.num_columns; column += kColumnStep) {
    for (const float value : LoadVec4(row + column).elements) {
      sum_of_squares = fmaf(value, value, sum_of_squares);
    }
  }
  sum_of_squares = BlockReduce(sum_of_squares, Sum(), GetSharedMemoryAs<NormScratch>());
  const float scale = 1 / sqrtf(sum_of_squares / input.num_columns + epsilon);
  float abs_max = kMinAbsMax;
#pragma unroll 4
  for (int column = GetThreadColumn(); column < input.num_columns; column += kColumnStep) {
    Vec4 values = LoadVec4(row + column);
    const Vec4 weights = LoadVec4(weight + column);
    for (int i = 0; i < 4; ++i) values.elements[i] *= scale * weights.elements[i];
    StoreVec4(values, output.GetRow(blockIdx.x) + column);
    abs_max = UpdateAbsMax(values, abs_max);
  }
  if (fp8_output.scales != nullptr) {
    QuantizeRowToFp8<kElementwiseThreads>(output, abs_max, fp8_output);
  }
}

// Stores four columns of row blockIdx.x, and returns them unrounded.
__device__ __forceinline__ Vec4 StoreSwiGlu(const GemmProduct& gate_up, GatedBias bias, int column,
                                            Tensor<Bf16> output) {
  Vec4 gates = LoadProduct(gate_up, blockIdx.x, column);
  Vec4 values = LoadProduct(gate_up, blockIdx.x, output.num_columns + column);
  if (bias.gate.data != nullptr) {
    const size_t bias_index = static_cast<size_t>(blockIdx.x) * bias.row_stride + column;
    gates = gates + LoadVec4(bias.gate.data + bias_index);
    values = values + LoadVec4(bias.up.data + bias_index);
  }
  for (int i = 0; i < 4; ++i) values.elements[i] *= ComputeSilu(gates.elements[i]);
  StoreVec4(values, output.GetRow(blockIdx.x) + column);
  return values;
}

__global__ void SwiGluKernel(GemmProduct gate_up, GatedBias bias, Tensor<Bf16> output) {
  TriggerAndSyncGrid();
  const int column = GetThreadColumn();
  if (column < output.num_columns) StoreSwiGlu(gate_up, bias, column, output);
}

// A row's scale depends on all its columns, so one large thread block computes the row.
constexpr int kFp8SwiGluThreads = 512;

__global__ void __launch_bounds__(kFp8SwiGluThreads, 3)
    SwiGluToFp8Kernel(GemmProduct gate_up, GatedBias bias, Tensor<Bf16> output,
                      Fp8Tensor fp8_output) {
  TriggerAndSyncGrid();
  float abs_max = kMinAbsMax;
  for (int column = 4 * threadIdx.x; column < output.num_columns; column += 4 * kFp8SwiGluThreads) {
    abs_max = UpdateAbsMax(StoreSwiGlu(gate_up, bias, column, output), abs_max);
  }
  QuantizeRowToFp8<kFp8SwiGluThreads>(output, abs_max, fp8_output);
}

__global__ void AddBiasKernel(const float* bias, Fp32Tensor tensor) {
  TriggerAndSyncGrid();
  const int column = GetThreadColumn();
  if (column >= tensor.num_columns) return;
  float* const values = tensor.GetRow(blockIdx.x) + column;
  StoreVec4(LoadVec4(values) + LoadVec4(bias + column), values);
}

// A thread moves its columns in the order of the rows, so no row is overwritten before it is read.
// Decode tokens come first in a batch, so few rows move.
__global__ void GatherRowsKernel(DeviceStep step, Fp32Tensor tensor) {
  TriggerAndSyncGrid();
  const int column = GetThreadColumn();
  if (column >= tensor.num_columns) return;
  constexpr int kRowsInFlight = 8;
  const int end_row = step.header->num_sampled_tokens;
  for (int first_row = step.header->first_moved_row; first_row < end_row;
       first_row += kRowsInFlight) {
    Vec4 values[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      values[i] = LoadVec4(
          tensor.GetRow(step.sampled_token_indices[min(first_row + i, end_row - 1)]) + column);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first_row + i < end_row) StoreVec4(values[i], tensor.GetRow(first_row + i) + column);
    }
  }
}

}  // namespace

cudaError_t EmbedTokens(cudaStream_t stream, const DeviceStep& step, const TokenId* previous_tokens,
                        const Matrix& table, TokenId first_token, float scale, Fp32Tensor output) {
  // Without PDL: the kernels that follow read the DeviceStep before they synchronize.
  return LaunchKernel(stream, MakeElementwiseConfig(output.num_rows, output.num_columns),
                      EmbedKernel, step.tokens, previous_tokens, table, first_token, scale, output);
}

cudaError_t ApplyRmsNorm(cudaStream_t stream, Fp32Tensor input, const int* source_rows,
                         const float* weight, float epsilon, Tensor<Bf16> output,
                         Fp8Tensor fp8_output) {
  const LaunchConfig launch_config = MakeRowConfig(output.num_rows, kElementwiseThreads);
  // The norm of the samples starts the sampling phase, and may follow a graph instead of a kernel.
  return source_rows == nullptr ? LaunchWithPdl(stream, launch_config, RmsNormKernel, input,
                                                source_rows, weight, epsilon, output, fp8_output)
                                : LaunchKernel(stream, launch_config, RmsNormKernel, input,
                                               source_rows, weight, epsilon, output, fp8_output);
}

cudaError_t ApplySwiGlu(cudaStream_t stream, GemmProduct gate_up, GatedBias bias,
                        Tensor<Bf16> output, Fp8Tensor fp8_output) {
  if (fp8_output.scales != nullptr) {
    return LaunchWithPdl(stream, MakeRowConfig(output.num_rows, kFp8SwiGluThreads),
                         SwiGluToFp8Kernel, gate_up, bias, output, fp8_output);
  }
  return LaunchWithPdl(stream, MakeElementwiseConfig(output.num_rows, output.num_columns),
                       SwiGluKernel, gate_up, bias, output);
}

cudaError_t AddBias(cudaStream_t stream, const float* bias, Fp32Tensor values) {
  return LaunchWithPdl(stream, MakeElementwiseConfig(values.num_rows, values.num_columns),
                       AddBiasKernel, bias, values);
}

cudaError_t GatherRows(cudaStream_t stream, const DeviceStep& step, void* data, int row_bytes) {
  const int num_columns = row_bytes / sizeof(float);
  return LaunchWithPdl(stream, MakeElementwiseConfig(1, num_columns), GatherRowsKernel, step,
                       Fp32Tensor{static_cast<float*>(data), 0, num_columns, num_columns});
}

}  // namespace caravan::cuda
