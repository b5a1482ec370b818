#include "kernels/cpu/executor.h"

#include <algorithm>
#include <ranges>

#include "kernels/cpu/attention/attention.h"

namespace caravan::cpu {

absl::Status CpuExecutor::AllocateScratch(Arena& arena) {
  context_.shape = &shape_;
  const size_t scratch_size =
      std::max(GetAttentionScratchSize(shape_.group_size(), shape_.head_size),
               GetSamplingScratchSize(shape_.vocab_size));
  context_.worker_scratch.resize(thread_pool_.num_threads());
  for (float*& scratch : context_.worker_scratch) {
    ASSIGN_OR_RETURN(scratch, arena.Allocate<float>(scratch_size));
  }
  ASSIGN_OR_RETURN(context_.rope_table,
                   arena.Allocate<float>(static_cast<size_t>(shape_.limits.max_num_tokens) * 2 *
                                         shape_.rope.num_pairs()));
  return absl::OkStatus();
}

absl::Status CpuExecutor::SubmitForward(const Batch& batch, KvPool& pool, Phase forward) {
  context_.batch = &batch;
  context_.kv_pool = &static_cast<PagedKvPool&>(pool);
  context_.sampled_tokens.AssignFromBatch(batch);
  context_.num_tokens = std::ssize(batch.tokens);
  context_.num_sampled_tokens = std::ssize(context_.sampled_tokens.indices());
  context_.adapters = shape_.adapters.num_matrices > 0 && HasAdapters(batch) ? &adapters_ : nullptr;
  if (context_.adapters != nullptr) {
    RETURN_IF_ERROR(adapters_.BeginStep(batch, context_.sampled_tokens.indices()));
  }

  context_.kv_pool->CopyBlocks(thread_pool_, batch.copies);
  token_indices_.assign_range(std::views::iota(0, context_.num_tokens));
  context_.plan.BuildPlan(batch, token_indices_, shape_, thread_pool_.num_threads());
  ComputeRopeTable(thread_pool_, batch, shape_.rope, context_.rope_table);
  forward(context_);
  return absl::OkStatus();
}

absl::Status CpuExecutor::SubmitSampling(const Batch& batch, Phase sampling) {
  context_.batch = &batch;
  context_.num_samples = std::ssize(batch.samples);
  context_.results.resize(batch.samples.size());
  sampling(context_);
  return absl::OkStatus();
}

}  // namespace caravan::cpu
