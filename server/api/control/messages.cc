#include "server/api/control/messages.h"

#include <algorithm>
#include <array>
#include <limits>
#include <variant>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/numbers.h"
#include "google/protobuf/util/time_util.h"

namespace caravan {
namespace {

void FillMessage(const KvEvent::Created& created, v1::KvEvent& event) {
  v1::KvCacheCreated& message = *event.mutable_created();
  for (const int num_blocks : created.num_blocks_per_level) {
    message.add_num_blocks_per_cache_level(num_blocks);
  }
  message.set_tokens_per_block(created.tokens_per_block);
}

void FillMessage(const KvEvent::Stored& stored, v1::KvEvent& event) {
  if (stored.parent_hash) event.mutable_stored()->set_parent_hash(*stored.parent_hash);
  if (stored.adapter != nullptr) {
    event.mutable_stored()->set_adapter_name(stored.adapter->name);
    event.mutable_stored()->set_adapter_id(stored.adapter->id);
  }
  for (const StoredBlock& block : stored.blocks) {
    v1::KvBlock& message = *event.mutable_stored()->add_blocks();
    message.set_block_hash(block.hash);
    message.mutable_token_ids()->Add(block.tokens.begin(), block.tokens.end());
    message.set_cache_level(block.level);
    message.set_priority(block.priority);
  }
}

void FillMessage(const KvEvent::Removed& removed, v1::KvEvent& event) {
  for (const BlockHash hash : removed.hashes) event.mutable_removed()->add_block_hashes(hash);
}

void FillMessage(const KvEvent::Updated::Change& change, v1::KvBlockUpdated::Change& message) {
  message.set_old_value(change.old_value);
  message.set_new_value(change.new_value);
}

void FillMessage(const KvEvent::Updated& updated, v1::KvEvent& event) {
  v1::KvBlockUpdated& message = *event.mutable_updated();
  message.set_block_hash(updated.hash);
  if (updated.level) FillMessage(*updated.level, *message.mutable_cache_level());
  if (updated.priority) FillMessage(*updated.priority, *message.mutable_priority());
}

void FillMessage(const KvEvent::Cleared& /*cleared*/, v1::KvEvent& event) {
  event.mutable_cleared();
}

void FillMessage(const std::array<int, kNumWaitReasons>& counts, v1::WaitingByReason& message) {
  const auto get_count = [&](WaitReason reason) { return counts[static_cast<int>(reason)]; };
  message.set_batch_full(get_count(WaitReason::kBatchFull));
  message.set_token_budget(get_count(WaitReason::kTokenBudget));
  message.set_blocks_reserved(get_count(WaitReason::kBlocksReserved));
  message.set_blocks_in_use(get_count(WaitReason::kBlocksInUse));
  message.set_prefix_computing(get_count(WaitReason::kPrefixComputing));
  message.set_blocks_loading(get_count(WaitReason::kBlocksLoading));
}

void FillMessage(const TierStats& tier, v1::TierStats& message) {
  message.set_max_blocks(tier.num_blocks);
  message.set_used_blocks(tier.num_blocks - tier.num_free_blocks);
  message.set_free_blocks(tier.num_free_blocks);
  message.set_cached_blocks(tier.num_cached_blocks);
}

void FillMessage(const KvCacheStats& cache, v1::KvCacheStats& message) {
  message.set_tokens_per_block(cache.tokens_per_block);
  FillMessage(cache.device, *message.mutable_device());
  FillMessage(cache.host, *message.mutable_host());
  message.set_allocated_blocks(cache.num_new_blocks + cache.num_reused_blocks);
  message.set_new_blocks(cache.num_new_blocks);
  message.set_reused_blocks(cache.num_reused_blocks);
  message.set_missed_blocks(cache.num_missed_blocks);
  message.set_queried_tokens(cache.num_queried_tokens);
  message.set_hit_tokens(cache.num_hit_tokens);
  message.set_hit_rate(cache.GetHitRate());
  message.set_offloaded_blocks(cache.num_offloaded_blocks);
  message.set_onboarded_blocks(cache.num_onboarded_blocks);
}

void FillMessage(const LoadStats& loads, v1::LoadStats& message) {
  message.set_loaded_blocks(loads.num_loaded_blocks);
  message.set_failed_loads(loads.num_failed_loads);
  message.set_timed_out_loads(loads.num_timed_out_loads);
}

void FillMessage(const ExternalTierStats& tiers, v1::KvCacheStats& message) {
  const StorageStats& disk = tiers.disk;
  FillMessage(TierStats{.num_blocks = disk.num_blocks,
                        .num_free_blocks = disk.num_blocks,
                        .num_cached_blocks = disk.num_cached_blocks},
              *message.mutable_disk());
  message.set_disk_written_blocks(disk.num_written_blocks);
  message.set_disk_write_errors(disk.num_write_errors);
  FillMessage(tiers.disk_loads, *message.mutable_disk_loads());
  FillMessage(tiers.peer_loads, *message.mutable_peer_loads());
}

void FillMessage(const SchedulerTotals& totals, v1::Totals& message) {
  message.set_steps(totals.num_steps);
  message.set_new_requests(totals.num_added_requests);
  message.set_completed_requests(totals.num_completed_requests);
  message.set_computed_tokens(totals.num_computed_tokens);
  message.set_recomputed_tokens(totals.num_recomputed_tokens);
  message.set_drafted_tokens(totals.num_draft_tokens);
  message.set_accepted_tokens(totals.num_accepted_tokens);
  message.set_model_drafted_tokens(totals.num_model_draft_tokens);
  message.set_model_accepted_tokens(totals.num_model_accepted_tokens);
  message.set_generated_tokens(totals.num_generated_tokens);
  message.set_pauses(totals.num_pauses);
}

void FillMessage(const MemoryUsage& memory, v1::MemoryStats& message) {
  message.set_cpu_bytes(memory.resident_bytes);
  message.set_gpu_bytes(memory.device.gpu_bytes);
  message.set_pinned_bytes(memory.device.pinned_bytes);
}

v1::Stage GetProtoStage(const SequenceState& sequence) {
  switch (sequence.stage) {
    case Stage::kUnstarted:
      return v1::STAGE_UNSTARTED;
    case Stage::kWaiting:
      return v1::STAGE_WAITING;
    case Stage::kLoading:
      return v1::STAGE_LOADING;
    case Stage::kPaused:
      return v1::STAGE_PAUSED;
    case Stage::kFinished:
      return v1::STAGE_FINISHED;
    case Stage::kRunning:
      break;
  }
  // The next decode step computes the last generated token, so that one is not part of the prefill.
  const int num_prefill_tokens =
      sequence.num_prompt_tokens + std::max(0, sequence.num_generated_tokens - 1);
  return sequence.num_computed_tokens < num_prefill_tokens ? v1::STAGE_CONTEXT
                                                           : v1::STAGE_GENERATING;
}

// v1::WaitReason lists the reasons in the same order, after WAIT_REASON_UNSPECIFIED.
v1::WaitReason GetProtoWaitReason(const SequenceState& sequence) {
  static_assert(v1::WaitReason_MAX == kNumWaitReasons);
  if (!sequence.wait_reason) return v1::WAIT_REASON_UNSPECIFIED;
  return static_cast<v1::WaitReason>(static_cast<int>(*sequence.wait_reason) + 1);
}

void FillRequestTimes(const RequestTiming& timing, v1::RequestState& message) {
  *message.mutable_arrival_time() = ToProtoTimestamp(ToWallTime(timing.arrival_time));
  if (timing.first_scheduled_time) {
    *message.mutable_first_scheduled_time() =
        ToProtoTimestamp(ToWallTime(*timing.first_scheduled_time));
  }
  if (timing.first_token_time) {
    *message.mutable_first_token_time() = ToProtoTimestamp(ToWallTime(*timing.first_token_time));
  }
  if (timing.last_token_time) {
    *message.mutable_last_token_time() = ToProtoTimestamp(ToWallTime(*timing.last_token_time));
  }
}

}  // namespace

google::protobuf::Timestamp ToProtoTimestamp(absl::Time time) {
  return google::protobuf::util::TimeUtil::NanosecondsToTimestamp(absl::ToUnixNanos(time));
}

v1::KvEventBatch BuildKvEventBatchMessage(const EventLog::SequencedBatch& sequenced_batch) {
  v1::KvEventBatch message;
  message.set_sequence_number(sequenced_batch.sequence_number);
  *message.mutable_time() = ToProtoTimestamp(sequenced_batch.batch->time);
  for (const KvEvent& event : sequenced_batch.batch->events) {
    v1::KvEvent& event_message = *message.add_events();
    event_message.set_event_id(event.id);
    std::visit([&](const auto& change) { FillMessage(change, event_message); }, event.change);
  }
  return message;
}

v1::IterationStats BuildStatsMessage(const IterationStats& stats, const MemoryUsage& memory,
                                     const LoadedModel& model) {
  v1::IterationStats message;
  message.set_iteration(stats.iteration);
  *message.mutable_time() = ToProtoTimestamp(ToWallTime(stats.end_time));
  message.set_latency_seconds(absl::ToDoubleSeconds(stats.latency));

  message.set_new_requests(stats.num_new_requests);
  message.set_completed_requests(stats.num_completed_requests);
  message.set_scheduled_sequences(stats.step.num_sequences());
  message.set_context_sequences(stats.step.num_prefill_sequences);
  message.set_generating_sequences(stats.step.num_decode_sequences);
  message.set_context_tokens(stats.step.num_prefill_tokens);

  message.set_active_requests(stats.num_active_requests);
  message.set_running_sequences(stats.num_running_sequences);
  message.set_max_batch_size(model.scheduler_options.max_batch_size);
  message.set_waiting_sequences(stats.num_waiting_sequences);
  message.set_paused_sequences(stats.num_paused_sequences);
  FillMessage(stats.num_waiting_by_reason, *message.mutable_waiting_by_reason());
  FillMessage(stats.cache, *message.mutable_kv_cache());
  FillMessage(stats.external_tiers, *message.mutable_kv_cache());
  message.mutable_kv_cache()->set_reserved_blocks(stats.num_reserved_blocks);
  FillMessage(stats.totals, *message.mutable_totals());
  FillMessage(memory, *message.mutable_memory());
  return message;
}

v1::ServerSettings BuildSettingsMessage(const LoadedModel& model) {
  const SchedulerOptions& options = model.scheduler_options;
  v1::ServerSettings message;
  message.set_server_version(CARAVAN_VERSION);
  message.set_model(model.name);
  message.set_device(model.sharded_model->GetDescription());
  message.set_scheduler_policy(options.policy == SchedulerPolicy::kGuaranteedNoEvict
                                   ? v1::SCHEDULER_POLICY_GUARANTEED_NO_EVICT
                                   : v1::SCHEDULER_POLICY_MAX_UTILIZATION);
  message.set_max_batch_size(options.max_batch_size);
  message.set_max_num_tokens(options.max_num_tokens);
  if (options.prefill_limit.max_tokens != std::numeric_limits<int>::max()) {
    message.set_max_prompt_chunk(options.prefill_limit.max_tokens);
  }
  message.set_max_seq_len(model.max_seq_len);
  message.set_tokens_per_block(options.cache.tokens_per_block);
  message.set_kv_block_bytes(model.kv_block_bytes);
  message.set_kv_cache_blocks(options.cache.num_device_blocks);
  message.set_host_cache_blocks(options.cache.num_host_blocks);
  message.set_block_reuse(options.cache.enable_block_reuse);
  if (options.cache.sliding_window) message.set_max_attention_window(*options.cache.sliding_window);
  message.set_event_buffer_size(options.event_buffer_blocks);
  message.set_kv_cache_dtype(GetDTypeName(model.kv_cache_dtype));
  message.set_weight_dtype(GetDTypeName(model.weight_plan.dtype));
  message.set_speculation_rows(options.max_speculative_batch_tokens);
  if (options.external_tiers.directory != nullptr) {
    message.set_kv_fingerprint(std::string(ViewObjectBytes(model.kv_fingerprint)));
  }
  if (!model.draft_name.empty()) {
    message.set_draft_model(model.draft_name);
    message.set_draft_weight_dtype(GetDTypeName(model.draft_weight_plan.dtype));
  }
  return message;
}

v1::RequestState BuildRequestStateMessage(std::span<const SequenceState> sequences,
                                          const LoadedModel& model) {
  const SequenceState& first_sequence = sequences.front();
  v1::RequestState message;
  message.set_request_id(first_sequence.request_id);
  message.set_external_request_id(first_sequence.external_request_id);
  message.set_tenant(first_sequence.tenant);
  message.set_priority(first_sequence.priority);
  message.set_prompt_tokens(first_sequence.num_prompt_tokens);
  message.set_max_tokens(first_sequence.max_tokens);
  message.set_cached_tokens(first_sequence.num_cached_tokens);
  message.set_reused_blocks(
      CeilDiv(first_sequence.num_cached_tokens, model.scheduler_options.cache.tokens_per_block));
  FillRequestTimes(first_sequence.timing, message);
  for (const SequenceState& sequence : sequences) {
    v1::OutputState& output = *message.add_outputs();
    output.set_stage(GetProtoStage(sequence));
    output.set_wait_reason(GetProtoWaitReason(sequence));
    output.set_computed_tokens(sequence.num_computed_tokens);
    output.set_generated_tokens(sequence.num_generated_tokens);
    output.set_held_blocks(sequence.num_blocks);
  }
  return message;
}

}  // namespace caravan
