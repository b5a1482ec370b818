#include "scheduler/reservation_policy.h"

#include <algorithm>

namespace caravan {

ReservationPolicy::ReservationPolicy(const SchedulerOptions& options, const KvCache& cache,
                                     const std::vector<Sequence*>& loading)
    : options_(options),
      cache_(cache),
      loading_(loading),
      charges_shared_blocks_(options.cache.sliding_window || options.recomputes_while_running()) {}

int ReservationPolicy::GetReservedLength(const Sequence& sequence) const {
  // The last token is never computed. Reserving max_length() - 1 tokens therefore avoids pauses.
  const int max_computed_length = sequence.request.max_length() - 1;
  if (options_.policy == SchedulerPolicy::kGuaranteedNoEvict) return max_computed_length;

  // Reserving the estimated length instead of max_tokens fills the pool when outputs are short.
  // When they are long, the estimate approaches max_tokens, which prevents thrashing.
  const int estimated_length = sequence.request.prompt_length() +
                               static_cast<int>(sequence.request.tenant->estimated_output_tokens);
  const int min_length = sequence.length() + options_.cache.tokens_per_block;
  return std::min(max_computed_length, std::max(estimated_length, min_length));
}

int ReservationPolicy::CountPeakBlocks(const Sequence& sequence, int num_computed_tokens) const {
  const int num_blocks = cache_.CountRequiredBlocks(GetReservedLength(sequence));
  if (!options_.cache.sliding_window) return num_blocks;
  const int num_step_tokens =
      options_.recomputes_while_running()
          ? options_.max_num_tokens
          : std::clamp(sequence.length() - num_computed_tokens, 1, options_.max_num_tokens);
  return std::min(num_blocks, options_.cache.GetMaxBlocksPerSequence(num_step_tokens));
}

int ReservationPolicy::CountRequiredBlocks(const Sequence& sequence,
                                           const PrefixMatch& match) const {
  return CountPeakBlocks(sequence, match.num_tokens) -
         (charges_shared_blocks_ ? 0 : cache_.CountReferencedBlocks(match));
}

// Excludes the blocks that the running `sequence` references, unless charges_shared_blocks_.
int ReservationPolicy::CountChargedBlocks(const Sequence& sequence) const {
  const int num_referenced_blocks = sequence.block_table.num_referenced_blocks();
  return std::max(CountReservedBlocks(sequence), num_referenced_blocks) -
         (charges_shared_blocks_ ? 0 : num_referenced_blocks);
}

int ReservationPolicy::CountUnreservedBlocks(std::span<Sequence* const> running) const {
  int num_blocks =
      charges_shared_blocks_ ? options_.cache.num_device_blocks : cache_.num_free_blocks();
  for (const Sequence* sequence : running) num_blocks -= CountChargedBlocks(*sequence);
  for (const Sequence* sequence : loading_) num_blocks -= CountChargedBlocks(*sequence);
  return num_blocks;
}

int ReservationPolicy::CountTenantBlocks(const Tenant& tenant,
                                         std::span<Sequence* const> running) const {
  if (tenant.num_running_sequences == 0 && loading_.empty()) return 0;
  int num_blocks = charges_shared_blocks_ ? 0 : cache_.CountReferencedBlocks(tenant.name);
  for (const std::span<Sequence* const> sequences : {running, std::span(loading_)}) {
    for (const Sequence* sequence : sequences) {
      if (sequence->request.tenant == &tenant) num_blocks += CountChargedBlocks(*sequence);
    }
  }
  return num_blocks;
}

void ReservationPolicy::RecordOutputLength(const Sequence& sequence) {
  float& estimate = sequence.request.tenant->estimated_output_tokens;
  estimate += (sequence.num_output_tokens() - estimate) / 8;
}

// Short outputs finish first, so the moving average is biased low while long ones are running.
void ReservationPolicy::RecordAllocationFailure(const Sequence& sequence) {
  float& estimate = sequence.request.tenant->estimated_output_tokens;
  estimate = std::max(estimate, 1.5F * sequence.num_output_tokens());
}

}  // namespace caravan
