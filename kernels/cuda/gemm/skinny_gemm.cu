// A GEMM for few rows, which is memory-bound. A thread block computes 16 outputs, and its warps
// split K. Weights are loaded from global memory directly into MMA registers, and their first loads
// overlap the previous kernel.
//
// A dot product allows any permutation of K. So a lane loads 16 consecutive bytes of weights and
// the matching activations, regardless of the K indices that an MMA fragment would assign to it.
//
// Quantized weights are converted to bf16 exactly, and their scales multiply the sums in fp32.

#include "kernels/cuda/gemm/kernels.h"
#include "kernels/cuda/gemm/weight_conversion.cuh"

namespace caravan::cuda {
namespace {

constexpr int kNumWarps = 8;
constexpr int kNumThreads = kNumWarps * kWarpSize;
constexpr int kTileOutputs = 16;

// Padded to avoid bank conflicts.
using WarpPartialSums = float[kNumWarps][kSkinnyGemmRows][kTileOutputs + 4];
static_assert(kSkinnyGemmRows * kTileOutputs == kNumThreads);

// One lane's 16 bytes of one output's weights.
struct WeightChunk {
  uint4 codes;
  GroupParameters group;  // Unused for bf16.
};

// Each part receives eight weights, as pairs of bf16.
template <DType kDType, int kNumParts>
__device__ __forceinline__ void ConvertChunk(const WeightChunk& chunk, uint4 (&parts)[kNumParts]) {
  const uint4& codes = chunk.codes;
  if constexpr (kDType == DType::kBf16) {
    parts[0] = codes;
  } else {
    const WeightConverter<kDType> converter(chunk.group.zero_point);
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < kNumParts; ++i) {
      parts[i] = converter.ConvertCodes(
          kDType == DType::kInt4 ? uint2{words[i], 0} : uint2{words[2 * i], words[2 * i + 1]});
    }
  }
}

// The block's rows are kNumRowFragments fragments of 8.
template <DType kDType, int kNumRowFragments>
class SkinnyGemmTile {
 public:
  __device__ explicit SkinnyGemmTile(const GemmArgs& args)
      : args_(args),
        tile_index_(blockIdx.x / CountRowGroups()),
        first_row_(blockIdx.x % CountRowGroups() * kSkinnyGemmRows) {}

  __device__ __forceinline__ void ComputeTile() const {
    float sums[kNumRowFragments][4] = {};
    RunMainLoop(sums);
#pragma unroll
    for (int i = 0; i < 4 * kNumRowFragments; ++i) {
      const int row = i / 4 * 8 + GetLaneId() % 4 * 2 + i % 2;
      const int column = GetLaneId() / 4 + i / 2 % 2 * 8;
      GetSharedMemoryAs<WarpPartialSums>()[GetWarpId()][row][column] = sums[i / 4][i % 4];
    }
    __syncthreads();
    StoreOutput(threadIdx.x / kTileOutputs, threadIdx.x % kTileOutputs);
  }

 private:
  static constexpr bool kIsQuantized = kDType != DType::kBf16;
  // For each of a lane's two outputs. Quantized weights need registers for their conversion, so
  // they prefetch to the L2 cache instead.
  static constexpr int kLoadsInFlight = kIsQuantized ? 2 : 4;
  static constexpr int kLaneK = 128 / GetDTypeBits(kDType);
  static constexpr int kLoadK = 4 * kLaneK;  // Four lanes have the same outputs.
  static constexpr int kWarpK = kLoadsInFlight * kLoadK;
  static constexpr int kBlockK = kNumWarps * kWarpK;

  static constexpr int kLineK = 8 * kLaneK;  // A cache line of 128 bytes.
  static constexpr int kThreadsPerOutput = kNumThreads / kTileOutputs;
  static constexpr int kPrefetchK = kThreadsPerOutput * kLineK;
  static_assert(kPrefetchK % kBlockK == 0);

  using Sums = float[kNumRowFragments][4];
  using ChunkPair = WeightChunk[2];  // For the lane's top and bottom outputs.

  struct WeightRegisters {
    ChunkPair loads[kLoadsInFlight];
  };

  __device__ __forceinline__ void RunMainLoop(Sums& sums) const {
    int first_k = GetWarpId() * kWarpK;
    WeightRegisters next_weights = LoadWeights(first_k);
    PrefetchWeights(kBlockK);
    GridDependencySync();
    for (; first_k < args_.weights.num_inputs; first_k += kBlockK) {
      const WeightRegisters weights = next_weights;
      next_weights = LoadWeights(first_k + kBlockK);
      if (kIsQuantized && first_k % kPrefetchK < kBlockK) {
        PrefetchWeights(first_k / kBlockK * kBlockK + kBlockK + kPrefetchK);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if constexpr (kIsQuantized) {
          MultiplyAndScaleChunks(weights.loads[i], GetLaneK(first_k, i), sums);
        } else {
          MultiplyChunks(weights.loads[i], GetLaneK(first_k, i), sums);
        }
      }
    }
  }

  // An MMA sums over four lanes. If their chunks are in several groups, each group has a separate
  // pass, in which the activations of the other lanes are zero.
  __device__ __forceinline__ void MultiplyAndScaleChunks(const ChunkPair& chunks, int k,
                                                         Sums& sums) const {
    const int lanes_per_group = args_.weights.format.group_size / kLaneK;
#pragma unroll 1
    for (int first_lane = 0; first_lane < 4; first_lane += lanes_per_group) {
      const int lane_mask = GetLaneId() % 4 ^ first_lane;
      Sums group_sums = {};
      MultiplyChunks(chunks, lane_mask < lanes_per_group ? k : args_.weights.num_inputs,
                     group_sums);
      const float scales[] = {__shfl_xor_sync(kFullMask, chunks[0].group.scale, lane_mask),
                              __shfl_xor_sync(kFullMask, chunks[1].group.scale, lane_mask)};
#pragma unroll
      for (int i = 0; i < 4 * kNumRowFragments; ++i) {
        sums[i / 4][i % 4] = fmaf(scales[i / 2 % 2], group_sums[i / 4][i % 4], sums[i / 4][i % 4]);
      }
    }
  }

  __device__ __forceinline__ void MultiplyChunks(const ChunkPair& chunks, int k, Sums& sums) const {
    uint4 top_parts[kLaneK / 8];
    uint4 bottom_parts[kLaneK / 8];
    ConvertChunk<kDType>(chunks[0], top_parts);
    ConvertChunk<kDType>(chunks[1], bottom_parts);
#pragma unroll
    for (int part_index = 0; part_index < kLaneK / 8; ++part_index) {
      const uint4 top_weights = top_parts[part_index];
      const uint4 bottom_weights = bottom_parts[part_index];
#pragma unroll
      for (int fragment = 0; fragment < kNumRowFragments; ++fragment) {
        const uint4 input = LoadActivations(fragment, k + 8 * part_index);
        MmaM16N8K16({top_weights.x, bottom_weights.x, top_weights.y, bottom_weights.y}, input.x,
                    input.y, sums[fragment]);
        MmaM16N8K16({top_weights.z, bottom_weights.z, top_weights.w, bottom_weights.w}, input.z,
                    input.w, sums[fragment]);
      }
    }
  }

  __device__ __forceinline__ WeightRegisters LoadWeights(int first_k) const {
    WeightRegisters weights = {};
#pragma unroll
    for (int i = 0; i < 2 * kLoadsInFlight; ++i) {
      const int k = GetLaneK(first_k, i / 2);
      if (k >= args_.weights.num_inputs) continue;
      const int output = GetLoadedOutput(GetLaneId() / 4 + i % 2 * 8);
      WeightChunk& chunk = weights.loads[i / 2][i % 2];
      chunk.codes = LoadStreaming(GetCodes(output, k));
      if constexpr (kIsQuantized) {
        chunk.group = LoadGroupParameters<kDType>(args_.weights.format, output, k);
      }
    }
    return weights;
  }

  // The block prefetches kPrefetchK weights of each output.
  __device__ __forceinline__ void PrefetchWeights(int first_k) const {
    const int k = first_k + threadIdx.x % kThreadsPerOutput * kLineK;
    if (k >= args_.weights.num_inputs) return;
    PrefetchToL2(GetCodes(GetLoadedOutput(threadIdx.x / kThreadsPerOutput), k));
  }

  __device__ __forceinline__ uint4 LoadActivations(int fragment, int k) const {
    const int row = first_row_ + 8 * fragment + GetLaneId() / 4;
    if (row >= args_.input.num_rows || k >= args_.weights.num_inputs) return {};
    return *reinterpret_cast<const uint4*>(args_.input.GetRow(row) + k);
  }

  __device__ __forceinline__ void StoreOutput(int row, int column) const {
    if (first_row_ + row >= args_.input.num_rows) return;
    const size_t offset =
        static_cast<size_t>(first_row_ + row) * args_.output_stride + GetOutputIndex(column);
    if (is_gated()) {
      if (column >= 8) return;
      float gate = ReduceWarps(row, column);
      float up = ReduceWarps(row, column + 8);
      if (args_.bias.gate.data != nullptr) {
        const size_t bias_index =
            static_cast<size_t>(first_row_ + row) * args_.bias.row_stride + GetOutputIndex(column);
        gate += args_.bias.gate.data[bias_index];
        up += args_.bias.up.data[bias_index];
      }
      static_cast<Bf16*>(args_.output)[offset] =
          static_cast<Bf16>(PackBf16(ComputeSilu(gate) * up, 0));
    } else if (GetOutputIndex(column) < args_.weights.num_outputs) {
      float& output = static_cast<float*>(args_.output)[offset];
      output = ReduceWarps(row, column) + (args_.epilogue == Epilogue::kAdd ? output : 0);
    }
  }

  __device__ __forceinline__ float ReduceWarps(int row, int column) const {
    float sum = 0;
#pragma unroll
    for (const auto& sums : GetSharedMemoryAs<WarpPartialSums>()) sum += sums[row][column];
    return sum;
  }

  // A gated tile has eight gate outputs and then their up outputs.
  __device__ int GetOutputIndex(int column) const {
    return is_gated() ? 8 * tile_index_ + column % 8 + column / 8 * (args_.weights.num_outputs / 2)
                      : kTileOutputs * tile_index_ + column;
  }

  __device__ int GetLoadedOutput(int column) const {
    return min(GetOutputIndex(column), args_.weights.num_outputs - 1);
  }

  // `k` is a multiple of kLaneK.
  __device__ const uint4* GetCodes(int output, unsigned k) const {
    return reinterpret_cast<const uint4*>(GetWeightRow(args_.weights, output)) + k / kLaneK;
  }

  __device__ static int GetLaneK(int first_k, int load_index) {
    return first_k + load_index * kLoadK + GetLaneId() % 4 * kLaneK;
  }

  __device__ int CountRowGroups() const { return CeilDiv(args_.input.num_rows, kSkinnyGemmRows); }
  __device__ bool is_gated() const { return args_.epilogue == Epilogue::kSwiGlu; }

  const GemmArgs& args_;
  const int tile_index_;
  const int first_row_;
};

template <DType kDType, int kNumRowFragments>
__global__ void __launch_bounds__(kNumThreads, 2) SkinnyGemmKernel(GemmArgs args) {
  TriggerDependentLaunch();
  SkinnyGemmTile<kDType, kNumRowFragments>(args).ComputeTile();
}

}  // namespace

cudaError_t RunSkinnyGemm(cudaStream_t stream, const GemmArgs& args) {
  const int num_rows = args.input.num_rows;
  const int num_blocks =
      CeilDiv(args.weights.num_outputs, kTileOutputs) * CeilDiv(num_rows, kSkinnyGemmRows);
  const auto select_kernel = [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    return num_rows <= 8 ? SkinnyGemmKernel<kDType, 1> : SkinnyGemmKernel<kDType, 2>;
  };
  const DType dtype = args.weights.format.dtype;
  const auto kernel = dtype == DType::kBf16
                          ? select_kernel(std::integral_constant<DType, DType::kBf16>())
                          : DispatchQuantizedType(dtype, select_kernel);
  return LaunchWithPdl(stream, {dim3(num_blocks), kNumThreads, sizeof(WarpPartialSums)}, kernel,
                       args);
}

}  // namespace caravan::cuda
