// The methods of Scheduler that move sequences through Stage::kLoading.

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "base/status.h"
#include "scheduler/scheduler.h"

namespace caravan {

bool Scheduler::needs_iteration() const {
  const bool waits_only_for_loads = !loading_.empty() && running_.empty() &&
                                    num_steps_in_flight() == 0 &&
                                    last_iteration_.step.num_sequences() == 0;
  return !is_idle() && !waits_only_for_loads;
}

absl::Time Scheduler::GetNextDeadline() const {
  return std::min(cache_.next_expiry_time(), block_loader_.GetNextDeadline());
}

int Scheduler::EvictCachedBlocks(std::optional<absl::string_view> tenant) {
  const int num_evicted_blocks = cache_.EvictCachedBlocks(tenant);
  block_loader_.EndEpoch();
  return num_evicted_blocks;
}

bool Scheduler::TryBeginLoad(const AdmissionQueue::Admission& admission, absl::Time now) {
  Sequence& sequence = *admission.sequence;
  if (options_.external_tiers.tiers.empty()) return false;
  const BlockLoader::BlockLimits limits = {
      .num_unreserved_blocks = reservation_policy_.CountUnreservedBlocks(running_),
      .num_fair_share_blocks = options_.cache.num_device_blocks / tenant_queues_.num_tenants()};
  if (!block_loader_.TryBeginLoad(sequence, admission.prefix_match.num_tokens, limits, now)) {
    return false;
  }
  sequence.load_state->wait_history = admission_queue_.wait_reasons().GetHistory(sequence.request);
  SetStage(sequence, Stage::kLoading);
  return true;
}

void Scheduler::RequeueLoadedSequences(absl::Time now) {
  std::vector<Sequence*> sequences = block_loader_.PollLoads(now);
  for (Sequence* sequence : sequences) RequeueLoadingSequence(*sequence);
  admission_queue_.set_loaded_sequences(std::move(sequences));
}

// A cancelled load loses no computation. That of a tenant with fewer blocks is never cancelled.
bool Scheduler::TryCancelLoadInsteadOfPause(const Sequence& victim) {
  const auto count_tenant_blocks = [&](const Sequence& sequence) {
    return reservation_policy_.CountTenantBlocks(*sequence.request.tenant, running_);
  };
  for (Sequence* sequence : std::views::reverse(loading_)) {
    if (count_tenant_blocks(*sequence) < count_tenant_blocks(victim)) continue;
    RequeueLoadingSequence(*sequence);
    return true;
  }
  return false;
}

void Scheduler::RequeueLoadingSequence(Sequence& sequence) {
  admission_queue_.wait_reasons().ReassignStepsSince(sequence.load_state->wait_history,
                                                     WaitReason::kBlocksLoading, sequence.request);
  SetStage(sequence, sequence.load_state->queued_stage);
}

// A load may have queued copies that no batch has taken, and must not start before they have run.
absl::Status Scheduler::CompleteEpochWithoutStep() {
  if (!block_loader_.is_enabled()) return absl::OkStatus();
  const int64_t epoch = block_loader_.EndEpoch();
  Batch batch;
  cache_.TakeCopies(batch.copies);
  if (!batch.copies.empty()) {
    speculator_.RecordBatch(batch);
    RETURN_IF_ERROR(options_.external_tiers.directory->memory().copy_blocks(batch.copies));
  }
  block_loader_.CompleteEpoch(epoch, clock_());
  return absl::OkStatus();
}

}  // namespace caravan
