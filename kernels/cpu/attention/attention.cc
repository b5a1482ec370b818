#include "kernels/cpu/attention/attention.h"

#include <algorithm>

namespace caravan::cpu {

void ComputeRopeTable(ThreadPool& thread_pool, const Batch& batch, const RopeConfig& config,
                      float* rope_table) {
  const RopeView rope = RopeView::FromConfig(config);
  ParallelForRows(thread_pool, std::ssize(batch.positions), [&](int token_index) {
    const auto next_sequence = std::ranges::upper_bound(batch.sequences, token_index, {},
                                                        &BatchSequence::first_token_index);
    const int rope_length = std::prev(next_sequence)->rope_length;
    float* const row = rope_table + static_cast<size_t>(token_index) * 2 * rope.num_pairs;
    for (int pair = 0; pair < rope.num_pairs; ++pair) {
      rope.WriteTableEntry(batch.positions[token_index], rope_length, pair, row);
    }
  });
}

void ApplyRopeAndCache(ComputeContext context, const AttentionArgs& args, const AttentionPlan& plan,
                       const float* rope_table) {
  context.thread_pool.ParallelFor(std::ssize(plan.query_tiles()), [&](int tile_index, int) {
    context.kernels.ApplyRopeAndCache(args, plan.query_tiles()[tile_index], rope_table);
  });
}

void RunAttention(ComputeContext context, const AttentionArgs& args, const AttentionPlan& plan,
                  std::span<float* const> worker_scratch, GemmInput output) {
  context.thread_pool.ParallelFor(std::ssize(plan.tasks()), [&](int task_index, int worker_index) {
    const AttentionTask& task = plan.tasks()[task_index];
    context.kernels.RunAttentionTask(args, task, &plan.kv_tile_indices()[task.kv_tile_offset],
                                     worker_scratch[worker_index], output);
  });
}

}  // namespace caravan::cpu
