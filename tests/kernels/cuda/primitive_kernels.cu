#include "kernels/cuda/gemm/weight_conversion.cuh"
#include "kernels/cuda/reductions.cuh"
#include "kernels/cuda/vectors.cuh"
#include "tests/kernels/cuda/primitive_kernels.h"

namespace caravan::cuda {
namespace {

__global__ void Exp2Kernel(float* values) { values[GetLaneId()] = Exp2(values[GetLaneId()]); }

__global__ void PackKernel(const float* pairs, Bf16* output) {
  reinterpret_cast<uint32_t*>(output)[GetLaneId()] =
      PackBf16(pairs[2 * GetLaneId()], pairs[2 * GetLaneId() + 1]);
}

__global__ void MmaKernel(LaneRegisters* lanes) {
  LaneRegisters& lane = lanes[GetLaneId()];
  MmaM16N8K16(lane.fragments, lane.b[0], lane.b[1], lane.sum);
}

using SharedRows = Bf16[kWarpSize][8];

__global__ void LdMatrixKernel(const Bf16* rows, bool is_transposed, LaneRegisters* lanes) {
  SharedRows& shared_rows = GetSharedMemoryAs<SharedRows>();
  for (int i = 0; i < 8; ++i) shared_rows[GetLaneId()][i] = rows[8 * GetLaneId() + i];
  __syncthreads();
  if (is_transposed) {
    LdMatrixX4Trans(shared_rows[GetLaneId() * 5 % kWarpSize], lanes[GetLaneId()].fragments);
  } else {
    LdMatrixX4(shared_rows[GetLaneId() * 5 % kWarpSize], lanes[GetLaneId()].fragments);
  }
}

using SharedVec4s = Vec4[64];

__global__ void CopyKernel(float* vectors) {
  SharedVec4s& shared_vectors = GetSharedMemoryAs<SharedVec4s>();
  CopyAsync(&shared_vectors[threadIdx.x], vectors + 4 * threadIdx.x, threadIdx.x % 3 != 0);
  CommitAsyncCopies();
  WaitForAsyncCopies<0>();
  __syncthreads();
  StoreVec4(shared_vectors[63 - threadIdx.x], vectors + 4 * threadIdx.x);
}

__global__ void PackFp8Kernel(const float* values, Fp8* output) {
  const int index = 4 * (blockIdx.x * kWarpSize + GetLaneId());
  StoreVec4(LoadVec4(values + index), output + index);
}

template <DType kDType>
__global__ void ConvertWeightsKernel(const uint8_t* codes, Bf16* output) {
  const uint8_t* const lane_codes = codes + 16 * GetLaneId();
  PrefetchToL2(lane_codes);
  const uint4 words = LoadStreaming(lane_codes);
  uint4* const destination =
      reinterpret_cast<uint4*>(output) + 2 * (blockIdx.x * kWarpSize + GetLaneId());
  const WeightConverter<kDType> converter(blockIdx.x);
  destination[0] = converter.ConvertCodes({words.x, words.y});
  destination[1] = converter.ConvertCodes({words.z, words.w});
}

__global__ void SlowCountKernel(float* counters) {
  TriggerAndSyncGrid();
  float counter_value = counters[GetLaneId()];
  for (int i = 0; i < 4096; ++i) counter_value += Exp2(0 * counter_value) / 4096;
  counters[GetLaneId()] = counter_value;
}

using SharedWarpMaxima = float[4];

__global__ void ReduceKernel(float* values) {
  const float value = values[threadIdx.x];
  const float sum = WarpReduce<4>(value, Sum());
  values[threadIdx.x] = sum + BlockReduce(value, Max(), GetSharedMemoryAs<SharedWarpMaxima>());
}

}  // namespace

cudaError_t RunExp2(cudaStream_t stream, float* values) {
  return LaunchKernel(stream, {dim3(1), kWarpSize}, Exp2Kernel, values);
}

cudaError_t RunPackBf16(cudaStream_t stream, const float* pairs, Bf16* output) {
  return LaunchKernel(stream, {dim3(1), kWarpSize}, PackKernel, pairs, output);
}

cudaError_t RunMmaM16N8K16(cudaStream_t stream, LaneRegisters* lanes) {
  return LaunchKernel(stream, {dim3(1), kWarpSize}, MmaKernel, lanes);
}

cudaError_t RunLdMatrixX4(cudaStream_t stream, const Bf16* rows, bool is_transposed,
                          LaneRegisters* lanes) {
  return LaunchKernel(stream, {dim3(1), kWarpSize, sizeof(SharedRows)}, LdMatrixKernel, rows,
                      is_transposed, lanes);
}

cudaError_t RunCopyAsync(cudaStream_t stream, float* vectors) {
  return LaunchKernel(stream, {dim3(1), 64, sizeof(SharedVec4s)}, CopyKernel, vectors);
}

cudaError_t RunPackFp8(cudaStream_t stream, const float* values, int num_values, Fp8* output) {
  return LaunchKernel(stream, {dim3(num_values / 128), kWarpSize}, PackFp8Kernel, values, output);
}

cudaError_t RunConvertWeights(cudaStream_t stream, DType dtype, const uint8_t* codes,
                              Bf16* output) {
  const auto kernel = DispatchQuantizedType(
      dtype, [](auto constant) { return &ConvertWeightsKernel<decltype(constant)::value>; });
  return LaunchKernel(stream, {dim3(256), kWarpSize}, kernel, codes, output);
}

cudaError_t RunPdlKernels(cudaStream_t stream, int num_kernels, float* counters) {
  cudaError_t error = cudaSuccess;
  for (int i = 0; i < num_kernels && error == cudaSuccess; ++i) {
    error = LaunchWithPdl(stream, {dim3(1), kWarpSize}, SlowCountKernel, counters);
  }
  return error;
}

cudaError_t RunReductions(cudaStream_t stream, float* values) {
  return LaunchKernel(stream, {dim3(1), 128, sizeof(SharedWarpMaxima)}, ReduceKernel, values);
}

}  // namespace caravan::cuda
