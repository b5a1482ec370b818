// QK-norm, RoPE and the KV cache write, which run between the QKV projection and attention. A warp
// processes one query head or key head of the token blockIdx.x.

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/reductions.cuh"
#include "kernels/cuda/vectors.cuh"

namespace caravan::cuda {
namespace {

constexpr int kHeadsPerBlock = 8;
constexpr int kMaxLanePairs = kMaxHeadSize / 2 / kWarpSize;

int CountQueryAndKeyHeads(const AttentionLayer& layer) {
  return layer.num_heads + layer.cache.num_kv_heads;
}

LaunchConfig MakeHeadLaunchConfig(const AttentionLayer& layer) {
  return {dim3(layer.qkv.num_rows, CeilDiv(CountQueryAndKeyHeads(layer), kHeadsPerBlock)),
          kHeadsPerBlock * kWarpSize};
}

__device__ int GetWarpHead() { return blockIdx.y * kHeadsPerBlock + GetWarpId(); }

// One lane's elements of a head, as the pairs that RoPE rotates. The elements that RoPE does not
// rotate are paired in the same way, after the rotated elements. Pairs past the head are zeros.
class HeadPairs {
 public:
  __device__ HeadPairs(const float* head, int head_size, int num_rope_pairs)
      : half_size_(head_size / 2), num_rope_pairs_(num_rope_pairs) {
    ForEachElement([&](float& value, int column) { value = head[column]; });
  }

  // Calls `visit_element(value, column)` for each of the lane's elements that is inside the head.
  template <typename Visit>
  __device__ __forceinline__ void ForEachElement(Visit visit_element) {
#pragma unroll
    for (int i = 0; i < kMaxLanePairs; ++i) {
      const int pair = GetPairIndex(i);
      if (pair >= half_size_) break;
      const bool is_rotated = pair < num_rope_pairs_;
      visit_element(pairs_[i][0], pair + (is_rotated ? 0 : num_rope_pairs_));
      visit_element(pairs_[i][1], pair + (is_rotated ? num_rope_pairs_ : half_size_));
    }
  }

  // `cos_sin` is the token's row of the RoPE table.
  __device__ __forceinline__ void ApplyRope(const float* cos_sin) {
#pragma unroll
    for (int i = 0; i < kMaxLanePairs; ++i) {
      const int pair = GetPairIndex(i);
      if (pair >= num_rope_pairs_) break;
      const float cosine = cos_sin[pair];
      const float sine = cos_sin[num_rope_pairs_ + pair];
      const float x = pairs_[i][0];
      const float y = pairs_[i][1];
      pairs_[i][0] = x * cosine - y * sine;
      pairs_[i][1] = y * cosine + x * sine;
    }
  }

 private:
  __device__ static int GetPairIndex(int i) { return i * kWarpSize + GetLaneId(); }

  const int half_size_;
  const int num_rope_pairs_;
  float pairs_[kMaxLanePairs][2] = {};
};

__global__ void RmsNormHeadsKernel(AttentionLayer layer, const float* weights, float epsilon) {
  TriggerAndSyncGrid();
  const int head_size = layer.cache.head_size;
  const int head_index = GetWarpHead();
  if (head_index >= layer.num_heads + layer.cache.num_kv_heads) return;
  float* const head = layer.qkv.GetRow(blockIdx.x) + head_index * head_size;
  HeadPairs elements(head, head_size, 0);
  float sum_of_squares = 0;
  elements.ForEachElement(
      [&](float value, int) { sum_of_squares = fmaf(value, value, sum_of_squares); });
  const float scale = 1 / sqrtf(WarpReduce(sum_of_squares, Sum()) / head_size + epsilon);
  const float* const head_weights = weights + (head_index < layer.num_heads ? 0 : head_size);
  elements.ForEachElement(
      [&](float value, int column) { head[column] = value * (scale * head_weights[column]); });
}

// All lanes of the warp must call StoreInCache.
__device__ __forceinline__ void StoreInCache(HeadPairs& elements, const KvLayer& cache,
                                             KvLayer::Part part, KvLayer::Slot slot, int kv_head) {
  if (!cache.is_int8) {
    Bf16* const destination = cache.GetAddress<Bf16>(part, slot, kv_head);
    elements.ForEachElement([&](float value, int column) {
      destination[column] = static_cast<Bf16>(PackBf16(value, 0));
    });
    return;
  }
  float abs_max = kMinAbsMax;
  elements.ForEachElement([&](float value, int) { abs_max = UpdateAbsMax(value, abs_max); });
  abs_max = WarpReduce(abs_max, Max());
  int8_t* const destination = cache.GetAddress<int8_t>(part, slot, kv_head);
  elements.ForEachElement(
      [&](float value, int column) { destination[column] = RoundToInt8(value * (127 / abs_max)); });
  if (GetLaneId() == 0) *cache.GetScale(part, slot, kv_head) = ComputeInt8Scale(abs_max);
}

// A key's warp also stores its value.
__global__ void RopeAndCacheKernel(AttentionLayer layer, const float* rope_table,
                                   int num_rope_pairs) {
  TriggerDependentLaunch();
  const KvLayer cache = layer.GetKvLayer();
  const int slot_index = layer.step.tokens[blockIdx.x].slot;
  GridDependencySync();
  const int kv_head = GetWarpHead() - layer.num_heads;
  if (slot_index == kNoSlot || kv_head >= cache.num_kv_heads) return;

  float* const head = layer.qkv.GetRow(blockIdx.x) + GetWarpHead() * cache.head_size;
  HeadPairs rotated_head(head, cache.head_size, num_rope_pairs);
  rotated_head.ApplyRope(rope_table + blockIdx.x * 2 * num_rope_pairs);
  if (kv_head < 0) {
    rotated_head.ForEachElement([&](float value, int column) { head[column] = value; });
    return;
  }

  // See KvLayer for the treatment of values that are not finite in bf16.
  constexpr float kMaxBf16 = 0x1.fep127F;
  HeadPairs values(head + cache.num_kv_heads * cache.head_size, cache.head_size, num_rope_pairs);
  bool has_non_finite_value = false;
  values.ForEachElement([&](float& value, int) {
    if (fabsf(value) <= kMaxBf16) return;
    value = 0;
    has_non_finite_value = true;
  });
  if (has_non_finite_value) rotated_head.ForEachElement([](float& key, int) { key = NAN; });

  const KvLayer::Slot slot = {slot_index / cache.tokens_per_block,
                              slot_index % cache.tokens_per_block};
  StoreInCache(rotated_head, cache, KvLayer::kKey, slot, kv_head);
  StoreInCache(values, cache, KvLayer::kValue, slot, kv_head);
}

__global__ void RopeTableKernel(const StepToken* tokens, RopeView rope, float* rope_table) {
  const int pair = threadIdx.x;
  if (pair >= rope.num_pairs) return;
  const StepToken token = tokens[blockIdx.x];
  rope.WriteTableEntry(token.position, token.rope_length, pair,
                       rope_table + blockIdx.x * 2 * rope.num_pairs);
}

}  // namespace

cudaError_t ComputeRopeTable(cudaStream_t stream, const DeviceStep& step, int num_tokens,
                             const RopeView& rope, float* rope_table) {
  return LaunchKernel(stream, {dim3(num_tokens), RoundUp(rope.num_pairs, kWarpSize)},
                      RopeTableKernel, step.tokens, rope, rope_table);
}

cudaError_t ApplyQkNorm(cudaStream_t stream, const AttentionLayer& layer, const float* weights,
                        float epsilon) {
  return LaunchWithPdl(stream, MakeHeadLaunchConfig(layer), RmsNormHeadsKernel, layer, weights,
                       epsilon);
}

cudaError_t ApplyRopeAndCache(cudaStream_t stream, const AttentionLayer& layer,
                              const float* rope_table, int num_rope_pairs) {
  return LaunchWithPdl(stream, MakeHeadLaunchConfig(layer), RopeAndCacheKernel, layer, rope_table,
                       num_rope_pairs);
}

}  // namespace caravan::cuda
