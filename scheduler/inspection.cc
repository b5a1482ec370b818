// The read-only methods of Scheduler.

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/numbers.h"
#include "base/status.h"
#include "scheduler/scheduler.h"

namespace caravan {
namespace {

absl::Status CheckSequenceInvariants(Sequence& sequence, std::span<Sequence* const> running,
                                     const SchedulerOptions& options) {
  const int stage = std::to_underlying(sequence.stage);
  if (const int count = std::ranges::count(running, &sequence);
      count != (sequence.stage == Stage::kRunning)) {
    return absl::InternalError(
        absl::StrFormat("occurs %d times in the running list with stage=%d", count, stage));
  }
  if (const bool is_in_queue = sequence.request.tenant->queue.contains(&sequence);
      is_in_queue != IsQueued(sequence.stage)) {
    return absl::InternalError(absl::StrFormat("is %s its tenant's queue with stage=%d",
                                               is_in_queue ? "in" : "missing from", stage));
  }
  if ((sequence.load_state != nullptr) != (sequence.stage == Stage::kLoading)) {
    return absl::InternalError(absl::StrFormat("%s a load state with stage=%d",
                                               sequence.load_state ? "has" : "lacks", stage));
  }
  if (sequence.stage == Stage::kLoading) return absl::OkStatus();  // Its table is ahead of it.
  if (const int limit = std::min(sequence.length(), sequence.request.max_length() - 1);
      sequence.num_computed_tokens > limit) {
    return absl::InternalError(absl::StrFormat("num_computed_tokens=%d exceeds the limit of %d",
                                               sequence.num_computed_tokens, limit));
  }
  const BlockTable& table = sequence.block_table;
  // A token whose sample was discarded for a late mask keeps its slot.
  const bool may_have_extra_slot = sequence.stage == Stage::kRunning && sequence.precomputes_mask();
  const int tokens_per_block = options.cache.tokens_per_block;
  if (const int expected = CeilDiv(sequence.num_computed_tokens, tokens_per_block);
      table.blocks.size() != expected &&
      table.blocks.size() !=
          CeilDiv(sequence.num_computed_tokens + may_have_extra_slot, tokens_per_block)) {
    return absl::InternalError(
        absl::StrFormat("block table has %d blocks, expected %d for num_computed_tokens=%d",
                        table.blocks.size(), expected, sequence.num_computed_tokens));
  }
  if (const int limit = options.cache.GetMaxBlocksPerSequence(options.max_num_tokens);
      table.num_referenced_blocks() > limit) {
    return absl::InternalError(
        absl::StrFormat("references %d blocks, but the sliding window allows %d",
                        table.num_referenced_blocks(), limit));
  }
  if (sequence.admission_attempt.skip_count > AdmissionQueue::kMaxSkipCount) {
    return absl::InternalError(absl::StrFormat("skip_count=%d exceeds kMaxSkipCount=%d",
                                               sequence.admission_attempt.skip_count,
                                               AdmissionQueue::kMaxSkipCount));
  }
  if (sequence.draft_state != nullptr && sequence.stage != Stage::kRunning) {
    return absl::InternalError(absl::StrFormat("has a draft state with stage=%d", stage));
  }
  if (sequence.stage == Stage::kRunning && options.rope_length_rule.recompute_on_crossing &&
      !sequence.has_extended_rope_kv &&
      sequence.num_computed_tokens > options.rope_length_rule.original_length) {
    return absl::InternalError(absl::StrFormat(
        "has num_computed_tokens=%d with the RoPE frequencies of original_length=%d",
        sequence.num_computed_tokens, options.rope_length_rule.original_length));
  }
  return absl::OkStatus();
}

bool IsWaiting(Stage stage) { return IsQueued(stage) || stage == Stage::kLoading; }

// Includes the sequences that do not exist yet.
void AppendSequenceStates(const Request& request, const WaitReasonTracker& wait_reasons,
                          std::vector<SequenceState>& states) {
  for (int index = 0; index < request.params().num_sequences; ++index) {
    SequenceState& state =
        states.emplace_back(SequenceState{.request_id = request.id(),
                                          .sequence_index = index,
                                          .stage = Stage::kUnstarted,
                                          .priority = request.params().priority,
                                          .num_prompt_tokens = request.prompt_length(),
                                          .num_cached_tokens = request.num_cached_tokens,
                                          .max_tokens = request.params().max_tokens,
                                          .timing = request.timing});
    if (index == 0) {
      state.external_request_id = request.params().request_id;
      state.tenant = request.params().tenant;
    }
    if (index >= std::ssize(request.sequences())) continue;
    const Sequence& sequence = request.sequences()[index];
    state.stage = sequence.stage;
    if (IsWaiting(sequence.stage)) state.wait_reason = wait_reasons.GetReason(sequence);
    state.num_computed_tokens = sequence.num_computed_tokens;
    state.num_generated_tokens = sequence.num_output_tokens();
    state.num_blocks = sequence.block_table.num_referenced_blocks();
  }
}

absl::Status CheckRequestInvariants(Request& request, std::span<Sequence* const> running,
                                    const SchedulerOptions& options) {
  const auto get_tenant = [](const Sequence* sequence) { return sequence->request.tenant; };
  if (const int count = std::ranges::count(running, request.tenant, get_tenant);
      count != request.tenant->num_running_sequences) {
    return absl::InternalError(
        absl::StrFormat("request %d: its tenant has num_running_sequences=%d, expected %d",
                        request.id(), request.tenant->num_running_sequences, count));
  }
  for (Sequence& sequence : request.sequences()) {
    const absl::Status status = CheckSequenceInvariants(sequence, running, options);
    if (status.ok()) continue;
    return WithContext(absl::StrFormat("request %d sequence %d", request.id(), sequence.index),
                       status);
  }
  return absl::OkStatus();
}

}  // namespace

IterationStats Scheduler::GetStats() const {
  IterationStats stats = last_iteration_;
  stats.num_active_requests = std::ssize(requests_);
  stats.num_running_sequences = std::ssize(running_);
  stats.num_waiting_sequences = tenant_queues_.num_queued_sequences();
  stats.num_paused_sequences = tenant_queues_.num_paused_sequences();
  stats.num_waiting_by_reason =
      admission_queue_.wait_reasons().CountSequencesByReason(stats.num_waiting_sequences);
  stats.num_waiting_sequences += block_loader_.num_loading_sequences();
  stats.num_waiting_by_reason[std::to_underlying(WaitReason::kBlocksLoading)] =
      block_loader_.num_loading_sequences();
  stats.num_reserved_blocks =
      cache_.num_free_blocks() - std::max(0, reservation_policy_.CountUnreservedBlocks(running_));
  stats.cache = cache_.GetStats();
  stats.external_tiers = block_loader_.GetStats();
  stats.totals = totals_;
  return stats;
}

std::vector<SequenceState> Scheduler::GetSequenceStates(const SequenceStateQuery& query) const {
  std::vector<std::pair<RequestId, const Request*>> selected_requests;
  for (const auto& [id, request] : requests_) {
    if (id < query.first_request_id) continue;
    if (query.tenant && request->params().tenant != *query.tenant) continue;
    selected_requests.emplace_back(id, request.get());
  }
  std::ranges::sort(selected_requests);
  std::vector<SequenceState> states;
  for (const auto& [id, request] : selected_requests) {
    if (std::ssize(states) >= query.max_sequences) break;
    AppendSequenceStates(*request, admission_queue_.wait_reasons(), states);
  }
  return states;
}

absl::Status Scheduler::CheckInvariants() const {
  std::vector<const BlockTable*> tables;
  int num_loads = 0;
  std::array<int, kNumWaitReasons> num_waiting_by_reason = {};
  for (const auto& [id, request] : requests_) {
    RETURN_IF_ERROR(CheckRequestInvariants(*request, running_, options_));
    for (const Sequence& sequence : request->sequences()) {
      if (sequence.stage == Stage::kRunning) tables.push_back(&sequence.block_table);
      num_loads += sequence.load_state != nullptr && sequence.load_state->load != nullptr;
      if (!IsWaiting(sequence.stage)) continue;
      const WaitReason reason = admission_queue_.wait_reasons().GetReason(sequence);
      ++num_waiting_by_reason[std::to_underlying(reason)];
    }
  }
  if (tables.size() != running_.size() || running_.size() > options_.max_running_sequences()) {
    return absl::InternalError(
        absl::StrFormat("the running list has %d sequences, expected %d and at most %d",
                        running_.size(), tables.size(), options_.max_running_sequences()));
  }
  if (num_loads != loading_.size()) {
    return absl::InternalError(absl::StrFormat("the loading list has %d sequences, expected %d",
                                               loading_.size(), num_loads));
  }
  for (const Sequence* sequence : loading_) tables.push_back(&sequence->block_table);
  if (const IterationStats stats = GetStats();
      stats.num_waiting_by_reason != num_waiting_by_reason) {
    return absl::InternalError(absl::StrFormat("num_waiting_by_reason={%s}, expected {%s}",
                                               absl::StrJoin(stats.num_waiting_by_reason, ", "),
                                               absl::StrJoin(num_waiting_by_reason, ", ")));
  }
  const int num_unreserved_blocks = reservation_policy_.CountUnreservedBlocks(running_);
  if (options_.policy == SchedulerPolicy::kGuaranteedNoEvict &&
      (num_unreserved_blocks < 0 || totals_.num_pauses > 0)) {
    return absl::InternalError(
        absl::StrFormat("GUARANTEED_NO_EVICT is violated: num_unreserved_blocks=%d, num_pauses=%d",
                        num_unreserved_blocks, totals_.num_pauses));
  }
  RETURN_IF_ERROR(tenant_queues_.CheckInvariants(std::ssize(requests_)));
  return cache_.CheckInvariants(tables);
}

}  // namespace caravan
