// The kernels that prepare a quantized GEMM's operands, and that scale its result.

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/gemm/kernels.h"
#include "kernels/cuda/gemm/weight_conversion.cuh"
#include "kernels/cuda/scaled_tensors.cuh"

namespace caravan::cuda {
namespace {

constexpr int kDequantizeThreads = 128;

// A thread block converts one output's row.
template <DType kDType>
__global__ void DequantizeKernel(Matrix matrix, Bf16* destination) {
  TriggerAndSyncGrid();
  Bf16* const row = destination + static_cast<size_t>(blockIdx.x) * matrix.num_inputs;
#pragma unroll 4
  for (int k = 8 * threadIdx.x; k < matrix.num_inputs; k += 8 * kDequantizeThreads) {
    const EightWeights weights = DequantizeWeights<kDType>(matrix, blockIdx.x, k);
    const uint2 low_pairs = PackBf16(weights.low);
    const uint2 high_pairs = PackBf16(weights.high);
    *reinterpret_cast<uint4*>(row + k) = {low_pairs.x, low_pairs.y, high_pairs.x, high_pairs.y};
  }
}

__global__ void GatherColumnsKernel(Tensor<Bf16> input, const int32_t* indices,
                                    Tensor<Bf16> output) {
  TriggerAndSyncGrid();
  const int column = GetThreadColumn();
  if (column >= output.num_columns) return;
  uint32_t values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int index = indices[column + i];
    values[i] = index < 0 ? 0 : static_cast<uint32_t>(input.GetRow(blockIdx.x)[index]);
  }
  *reinterpret_cast<uint2*>(output.GetRow(blockIdx.x) + column) = {values[0] | values[1] << 16,
                                                                   values[2] | values[3] << 16};
}

__global__ void QuantizeToFp8Kernel(Tensor<Bf16> input, Fp8Tensor output) {
  TriggerAndSyncGrid();
  float abs_max = kMinAbsMax;
#pragma unroll 4
  for (int column = 4 * threadIdx.x; column < input.num_columns;
       column += 4 * kElementwiseThreads) {
    abs_max = UpdateAbsMax(LoadVec4(input.GetRow(blockIdx.x) + column), abs_max);
  }
  QuantizeRowToFp8<kElementwiseThreads>(input, abs_max, output);
}

__global__ void ScaleProductKernel(GemmProduct product, bool accumulates, Fp32Tensor output) {
  TriggerAndSyncGrid();
  const int column = GetThreadColumn();
  if (column >= output.num_columns) return;
  float* const destination = output.GetRow(blockIdx.x) + column;
  const Vec4 values = LoadProduct(product, blockIdx.x, column);
  StoreVec4(accumulates ? values + LoadVec4(destination) : values, destination);
}

}  // namespace

cudaError_t DequantizeToBf16(cudaStream_t stream, const Matrix& source, Bf16* destination) {
  const auto kernel = DispatchQuantizedType(
      source.format.dtype, [](auto dtype) { return &DequantizeKernel<decltype(dtype)::value>; });
  return LaunchWithPdl(stream, {dim3(source.num_outputs), kDequantizeThreads}, kernel, source,
                       destination);
}

cudaError_t GatherColumns(cudaStream_t stream, Tensor<Bf16> input, const int32_t* indices,
                          Tensor<Bf16> output) {
  return LaunchWithPdl(stream, MakeElementwiseConfig(output.num_rows, output.num_columns),
                       GatherColumnsKernel, input, indices, output);
}

cudaError_t QuantizeToFp8(cudaStream_t stream, Tensor<Bf16> input, Fp8Tensor output) {
  return LaunchWithPdl(stream, MakeRowConfig(input.num_rows, kElementwiseThreads),
                       QuantizeToFp8Kernel, input, output);
}

cudaError_t ScaleProduct(cudaStream_t stream, GemmProduct product, bool accumulates,
                         Fp32Tensor output) {
  return LaunchWithPdl(stream, MakeElementwiseConfig(output.num_rows, output.num_columns),
                       ScaleProductKernel, product, accumulates, output);
}

}  // namespace caravan::cuda
