// Paged attention. A thread block runs one task (blockIdx.y) for one KV head (blockIdx.x), in one
// of two kernels that do the same arithmetic for each query:
//
//   prefill  8 warps, each with 16 queries of its own.
//   decode   4 warps with the same 16 queries. Each computes the scores of a quarter of a tile's
//            keys, and then a quarter of the output columns.

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/online_softmax.cuh"

namespace caravan::cuda {
namespace {

template <AttentionKernel kKernel>
constexpr int kNumWarps =
    // NOLINTNEXTLINE(google-readability-casting): it reports the substituted kKernel as a cast.
    kKernel == AttentionKernel::kDecode ? 4 : kPrefillTaskQueries / kWarpQueries;
static_assert(kDecodeTaskQueries == kWarpQueries);

// With more than kMaxPrefetchingBlocks thread blocks, prefetched segments would thrash the L2
// cache.
constexpr int kMaxPrefetchingBlocks = 128;

template <int kHeadSize, typename Element>
struct AttentionSharedMemory {
  using ScoreRow = Vec4[kWarpSize];

  // A single int8 stage is unused from its dequantization to the next tile's barrier. With a
  // separate buffer, 256 columns would exceed the 99 KiB of compute capability 8.6.
  static constexpr bool kStoresScoresInStage =
      sizeof(Element) == 1 && KvStages<kHeadSize, Element>::kNumStages == 1;

  // The decode kernel's warps exchange their scores in this buffer.
  __device__ ScoreRow* GetScoreBuffer() {
    if constexpr (kStoresScoresInStage) {
      return reinterpret_cast<ScoreRow*>(stages.elements);
    } else {
      return scores;
    }
  }

  KvStages<kHeadSize, Element> stages;
  ScoreRow scores[kStoresScoresInStage ? 1 : kKvTileTokens / 8];
  bool is_last_split;
};

// kHeadSize is the padded size; see PadHeadSize.
template <AttentionKernel kKernel, int kHeadSize, typename Element>
class TaskRunner {
 public:
  __device__ TaskRunner(const AttentionArgs& args, const AttentionTask& task)
      : args_(args), task_(task) {}

  __device__ __forceinline__ void RunTask(bool should_prefetch) const {
    Accumulator output;
    AttendToRange(should_prefetch, output);
    if (task_.is_shared_prefix || task_.num_splits > 1) {
      StorePartial(task_.num_prefix_splits + task_.split_index, output);
      if (task_.is_shared_prefix || !ArriveAtSplitCounter()) return;
      output = {};
      MergePartials(task_.num_prefix_splits, task_.num_splits, output);
    }
    StoreOutput(output);
  }

 private:
  static constexpr bool kIsDecode = kKernel == AttentionKernel::kDecode;
  static constexpr int kWarpColumns = kIsDecode ? kHeadSize / kNumWarps<kKernel> : kHeadSize;
  using Accumulator = OutputAccumulator<kWarpColumns>;
  using Scores = ScoreFragments<kKvTileTokens>;

  struct Query {
    QueryToken token;
    int head;
  };

  __device__ __forceinline__ void AttendToRange(bool should_prefetch, Accumulator& output) const {
    const KvLayer cache = args_.layer.GetKvLayer();
    const KvTileLoader<kHeadSize, Element, kNumWarps<kKernel>> loader(
        cache, task_, FindWindowStart(),
        args_.layer.step.header->block_tables + task_.block_table_offset, GetKvHead(),
        GetSharedMemory().stages);
    const Query queries[2] = {GetQuery(0), GetQuery(1)};
    if (should_prefetch) loader.PrefetchToL2();
    GridDependencySync();
    loader.FillPipeline();

    QueryFragments<kHeadSize> query_fragments;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      query_fragments.LoadQuery(half, GetHeadAddress(args_.layer.qkv, queries[half]), head_size());
    }
    if (kIsDecode && task_.split_index == 0) MergePartials(0, task_.num_prefix_splits, output);

    Accumulator segment_output;
    for (int tile_index = loader.begin_tile(); tile_index < loader.end_tile(); ++tile_index) {
      KvTile<kHeadSize>& tile = loader.WaitForTile(tile_index);
      if (GetFirstWarpQuery() >= CountQueries()) continue;
      Scores scores = {};
      ComputeScores(query_fragments, tile.parts[KvLayer::kKey], scores);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (kIsDecode && 8 * half >= CountQueries()) continue;
        ApplyCausalMask(half, queries[half].token.position - tile_index * kKvTileTokens,
                        args_.layer.window_size, scores);
        segment_output.UpdateOnlineSoftmax(half, args_.score_scale, scores);
      }
      segment_output.AccumulatePv(scores, tile.parts[KvLayer::kValue], GetFirstWarpColumn());
      const int tile_end = (tile_index + 1) * kKvTileTokens;
      if (GetKvSegmentStart(tile_end) == tile_end || tile_end >= task_.kv_end) {
        output.MergeSegment(segment_output);
      }
    }
  }

  // All layers share one plan, so a layer with a smaller window skips the first tiles of a task.
  // The queries of a shared prefix are in no particular order, but all follow the prefix.
  __device__ int FindWindowStart() const {
    const int min_position = task_.is_shared_prefix
                                 ? task_.kv_end
                                 : args_.layer.step.query_tokens[task_.first_query_token].position;
    return min_position + 1 - args_.layer.window_size;
  }

  __device__ __forceinline__ static void ComputeScores(const QueryFragments<kHeadSize>& queries,
                                                       SwizzledTile<kHeadSize>& keys,
                                                       Scores& scores) {
    if constexpr (kIsDecode) {
      constexpr int kWarpTokens = kKvTileTokens / kNumWarps<kKernel>;
      ScoreFragments<kWarpTokens> warp_scores = {};
      queries.ComputeQk(keys, GetWarpId() * kWarpTokens, warp_scores);
      auto* const shared_scores = GetSharedMemory().GetScoreBuffer();
#pragma unroll
      for (int i = 0; i < kWarpTokens / 8; ++i) {
        shared_scores[GetWarpId() * kWarpTokens / 8 + i][GetLaneId()] = {
            {warp_scores[i][0], warp_scores[i][1], warp_scores[i][2], warp_scores[i][3]}};
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kKvTileTokens / 8; ++i) {
        const Vec4 fragment = shared_scores[i][GetLaneId()];
        for (int j = 0; j < 4; ++j) scores[i][j] = fragment.elements[j];
      }
    } else {
      queries.ComputeQk(keys, 0, scores);
    }
  }

  __device__ __forceinline__ void StoreOutput(const Accumulator& output) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (GetQueryIndex(half) >= CountQueries()) continue;
      Bf16* const destination =
          GetHeadAddress(args_.output, GetQuery(half)) + GetFirstWarpColumn() + GetLaneColumn();
      const float scale = 1 / output.softmax[half].exp_sum;
#pragma unroll
      for (int i = 0; i < kWarpColumns / 8; ++i) {
        if (GetFirstWarpColumn() + 8 * i >= head_size()) break;
        *reinterpret_cast<uint32_t*>(destination + 8 * i) =
            PackBf16(output.values[i][2 * half] * scale, output.values[i][2 * half + 1] * scale);
      }
    }
  }

  __device__ __forceinline__ void StorePartial(int partial_index, const Accumulator& output) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (GetQueryIndex(half) >= CountQueries()) continue;
      float2* const partial = GetPartial(GetQuery(half), partial_index);
      const int column = GetFirstWarpColumn() + GetLaneColumn();
#pragma unroll
      for (int i = 0; i < kWarpColumns / 8; ++i) {
        partial[column / 2 + 4 * i] = {output.values[i][2 * half], output.values[i][2 * half + 1]};
      }
      if (column > 0) continue;
      partial[kHeadSize / 2] = {output.softmax[half].max_score, output.softmax[half].exp_sum};
    }
  }

  // The loads bypass the L1 cache, which is not coherent with other multiprocessors' stores.
  __device__ __forceinline__ void MergePartials(int first_partial, int num_partials,
                                                Accumulator& output) const {
    [[maybe_unused]] constexpr int kUnroll = kIsDecode ? 8 : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (GetQueryIndex(half) >= CountQueries()) continue;
      const Query query = GetQuery(half);
      const int column = GetFirstWarpColumn() + GetLaneColumn();
#pragma unroll(kUnroll)
      for (int partial_index = first_partial; partial_index < first_partial + num_partials;
           ++partial_index) {
        const float2* const partial = GetPartial(query, partial_index);
        const float2 state = __ldcg(partial + kHeadSize / 2);
        const MergeScales scales = output.softmax[half].MergeState({state.x, state.y});
#pragma unroll
        for (int i = 0; i < kWarpColumns / 8; ++i) {
          const float2 pair = __ldcg(partial + column / 2 + 4 * i);
          float* const values = &output.values[i][2 * half];
          values[0] = scales.MergeValues(values[0], pair.x);
          values[1] = scales.MergeValues(values[1], pair.y);
        }
      }
    }
  }

  // Returns true in the last split to finish, which then merges all partial results. This saves a
  // kernel launch in each layer.
  __device__ __forceinline__ bool ArriveAtSplitCounter() const {
    const int counter_index =
        task_.first_query_token * args_.layer.cache.num_kv_heads + GetKvHead();
    return ArriveAtCounter(args_.workspace.arrival_counts[counter_index], task_.num_splits,
                           GetSharedMemory().is_last_split);
  }

  __device__ static auto& GetSharedMemory() {
    return GetSharedMemoryAs<AttentionSharedMemory<kHeadSize, Element>>();
  }

  __device__ static int GetKvHead() { return blockIdx.x; }
  __device__ static int GetFirstWarpQuery() { return kIsDecode ? 0 : GetWarpId() * kWarpQueries; }
  __device__ static int GetFirstWarpColumn() { return kIsDecode ? GetWarpId() * kWarpColumns : 0; }

  __device__ static int GetQueryIndex(int half) {
    return GetFirstWarpQuery() + 8 * half + GetLaneId() / 4;
  }

  __device__ int head_size() const { return args_.layer.cache.head_size; }
  __device__ int CountQueries() const { return task_.num_query_tokens * args_.group_size; }

  // Lanes past the task's queries repeat the last query, and store nothing.
  __device__ Query GetQuery(int half) const {
    const int query_index = min(GetQueryIndex(half), CountQueries() - 1);
    return {args_.layer.step.query_tokens[task_.first_query_token + query_index / args_.group_size],
            GetKvHead() * args_.group_size + query_index % args_.group_size};
  }

  template <typename T>
  __device__ T* GetHeadAddress(const Tensor<T>& rows, const Query& query) const {
    return rows.GetRow(query.token.token_index) + query.head * head_size();
  }

  __device__ float2* GetPartial(const Query& query, int partial_index) const {
    const size_t partial_head_index =
        (query.token.first_partial + partial_index) * args_.layer.num_heads + query.head;
    return reinterpret_cast<float2*>(args_.workspace.partials +
                                     partial_head_index * GetPartialFloatCount(kHeadSize));
  }

  const AttentionArgs& args_;
  const AttentionTask& task_;  // A copy would make the prefill kernel spill registers.
};

template <AttentionKernel kKernel, int kHeadSize, typename Element>
__global__ void __launch_bounds__(kNumWarps<kKernel>* kWarpSize,
                                  kKernel == AttentionKernel::kDecode && kHeadSize <= 128 ? 3 : 1)
    PagedAttentionKernel(AttentionArgs args) {
  TriggerDependentLaunch();
  const StepHeader& header = *args.layer.step.header;
  const bool is_decode = kKernel == AttentionKernel::kDecode;
  const int begin_task = is_decode ? 0 : header.num_decode_tasks;
  const int end_task = header.num_decode_tasks + (is_decode ? 0 : header.num_prefill_tasks);
  for (int task_index = begin_task + blockIdx.y; task_index < end_task; task_index += gridDim.y) {
    TaskRunner<kKernel, kHeadSize, Element>(args, args.layer.step.tasks[task_index])
        .RunTask(/*should_prefetch=*/end_task * gridDim.x <= kMaxPrefetchingBlocks);
    __syncthreads();  // The next task overwrites the tiles.
  }
  // One block must wait even if there is no task. The other blocks exit immediately.
  if (blockIdx.x == 0 && blockIdx.y == 0) GridDependencySync();
}

struct KernelVariant {
  void (*function)(AttentionArgs);
  int num_threads;
  size_t shared_bytes;
};

template <int kHeadSize, typename Element>
KernelVariant SelectVariant(AttentionKernel kernel) {
  using enum AttentionKernel;
  constexpr size_t kSharedBytes = sizeof(AttentionSharedMemory<kHeadSize, Element>);
  if (kernel == kDecode) {
    return {PagedAttentionKernel<kDecode, kHeadSize, Element>, kNumWarps<kDecode> * kWarpSize,
            kSharedBytes};
  }
  return {PagedAttentionKernel<kPrefill, kHeadSize, Element>, kNumWarps<kPrefill> * kWarpSize,
          kSharedBytes};
}

KernelVariant SelectVariant(AttentionKernel kernel, int head_size, bool is_int8) {
  switch (PadHeadSize(head_size)) {
    case 64:
      return is_int8 ? SelectVariant<64, int8_t>(kernel) : SelectVariant<64, Bf16>(kernel);
    case 128:
      return is_int8 ? SelectVariant<128, int8_t>(kernel) : SelectVariant<128, Bf16>(kernel);
    default:
      return is_int8 ? SelectVariant<256, int8_t>(kernel) : SelectVariant<256, Bf16>(kernel);
  }
}

}  // namespace

cudaError_t PrepareAttention(int head_size, bool is_int8) {
  for (const auto kernel : {AttentionKernel::kPrefill, AttentionKernel::kDecode}) {
    const KernelVariant variant = SelectVariant(kernel, head_size, is_int8);
    const cudaError_t error =
        cudaFuncSetAttribute(variant.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(variant.shared_bytes));
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t RunAttention(cudaStream_t stream, AttentionKernel kernel, int num_tasks,
                         const AttentionArgs& args) {
  const KvLayer& cache = args.layer.cache;
  const KernelVariant variant = SelectVariant(kernel, cache.head_size, cache.is_int8);
  constexpr int kMaxGridHeight = 65535;
  const dim3 grid(cache.num_kv_heads, num_tasks < kMaxGridHeight ? num_tasks : kMaxGridHeight);
  return LaunchWithPdl(stream, {grid, variant.num_threads, variant.shared_bytes}, variant.function,
                       args);
}

}  // namespace caravan::cuda
