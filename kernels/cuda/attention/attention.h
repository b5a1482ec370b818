#pragma once

#include "kernels/cuda/attention/kv_layout.h"
#include "kernels/cuda/device_step.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

// Launchers of the QK-norm, RoPE and attention kernels. kernels/ops.h describes the operations.

namespace caravan::cuda {

struct AttentionLayer {
  __device__ KvLayer GetKvLayer() const {
    KvLayer layer = cache;
    layer.pool = step.header->kv_pool;
    return layer;
  }

  DeviceStep step;
  Tensor<float> qkv;
  int num_heads;
  int window_size;
  KvLayer cache;  // `cache.pool` is null.
};

// Writes a row of `rope_table` for each token; see RopeView::WriteTableEntry.
cudaError_t ComputeRopeTable(cudaStream_t stream, const DeviceStep& step, int num_tokens,
                             const RopeView& rope, float* rope_table);

cudaError_t ApplyQkNorm(cudaStream_t stream, const AttentionLayer& layer, const float* weights,
                        float epsilon);

cudaError_t ApplyRopeAndCache(cudaStream_t stream, const AttentionLayer& layer,
                              const float* rope_table, int num_rope_pairs);

struct SplitKvWorkspace {
  float* partials;      // [max_partials][num_heads][GetPartialFloatCount]
  int* arrival_counts;  // [max_num_tokens][num_kv_heads] All 0 between launches.
};

struct AttentionArgs {
  AttentionLayer layer;
  SplitKvWorkspace workspace;
  Tensor<Bf16> output;
  int group_size;
  float score_scale;  // See ModelShape::GetLog2ScoreScale.
};

enum class AttentionKernel { kPrefill, kDecode };

// Raises the kernels' shared memory limit. Must be called before RunAttention.
cudaError_t PrepareAttention(int head_size, bool is_int8);

// The grid is sized for `num_tasks`, but the kernel loops over the task count in StepHeader.
cudaError_t RunAttention(cudaStream_t stream, AttentionKernel kernel, int num_tasks,
                         const AttentionArgs& args);

}  // namespace caravan::cuda
