#pragma once

#include <span>

#include "kernels/batch.h"
#include "kernels/cpu/attention/plan.h"
#include "kernels/cpu/runtime/compute_context.h"
#include "kernels/model_shape.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

// Writes a row of `rope_table` for each token of `batch`; see RopeView::WriteTableEntry.
void ComputeRopeTable(ThreadPool& thread_pool, const Batch& batch, const RopeConfig& config,
                      float* rope_table);

// Applies RoPE to the queries and keys of args.qkv in place, and stores the keys and values in
// args.kv. `plan` must cover every token of the batch.
void ApplyRopeAndCache(ComputeContext context, const AttentionArgs& args, const AttentionPlan& plan,
                       const float* rope_table);

// `worker_scratch` has one buffer of GetAttentionScratchSize floats for each worker.
void RunAttention(ComputeContext context, const AttentionArgs& args, const AttentionPlan& plan,
                  std::span<float* const> worker_scratch, GemmInput output);

}  // namespace caravan::cpu
