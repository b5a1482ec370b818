#include "scheduler/scheduler.h"

#include <algorithm>

#include "base/status.h"

namespace caravan {

Scheduler::Scheduler(const SchedulerOptions& options, Runner& runner, Clock clock,
                     JobPoster post_grammar_jobs)
    : options_(options),
      runner_(runner),
      clock_(std::move(clock)),
      cache_(options_.cache, /*logs_changes=*/options_.external_tiers.directory != nullptr),
      reservation_policy_(options_, cache_, loading_),
      fair_share_(options_, reservation_policy_, tenant_queues_),
      admission_queue_(options_, cache_, tenant_queues_, reservation_policy_, fair_share_),
      block_loader_(options_, cache_, reservation_policy_, loading_),
      speculator_(options_, cache_, runner.max_steps_in_flight() > 1, clock_),
      mask_scheduler_(options_, std::move(post_grammar_jobs)),
      last_iteration_{.end_time = clock_()} {}

// --- The step loop

absl::Status Scheduler::RunIteration() {
  // A step that is already in flight has occupied the device since the previous one ended.
  const absl::Time start_time = num_steps_in_flight() > 0 ? last_iteration_.end_time : clock_();

  if (num_steps_in_flight() == 0) RETURN_IF_ERROR(SubmitNextStep());
  StepStats step_stats;
  if (num_steps_in_flight() > 0) {
    if (runner_.max_steps_in_flight() > 1 && !MustSyncForSpeculation()) {
      RETURN_IF_ERROR(SubmitNextStep());
    }
    step_stats = oldest_step().stats;
    RETURN_IF_ERROR(CompleteOldestStep());
  } else if (std::ranges::any_of(running_, &Sequence::is_waiting_for_mask)) {
    mask_scheduler_.WaitForAnyJob();
  }
  if (num_steps_in_flight() == 0) RETURN_IF_ERROR(CompleteEpochWithoutStep());

  const absl::Time end_time = clock_();
  mask_scheduler_.set_step_latency(end_time - start_time);
  speculator_.RecordStepLatency(step_stats, end_time - start_time);
  block_loader_.RecordStepLatency(step_stats, end_time - start_time);
  const SchedulerTotals& previous_totals = last_iteration_.totals;
  last_iteration_ = {
      .iteration = last_iteration_.iteration + 1,
      .end_time = end_time,
      .latency = end_time - start_time,
      .step = step_stats,
      .num_new_requests =
          static_cast<int>(totals_.num_added_requests - previous_totals.num_added_requests),
      .num_completed_requests =
          static_cast<int>(totals_.num_completed_requests - previous_totals.num_completed_requests),
      .totals = totals_};
  return absl::OkStatus();
}

// Submits nothing if no sequence can be scheduled.
absl::Status Scheduler::SubmitNextStep() {
  Step& step = steps_[num_submitted_steps_ % 2];
  RETURN_IF_ERROR(ScheduleStep(step));
  if (step.batch.tokens.empty()) return absl::OkStatus();
  cache_.TakeCopies(step.batch.copies);
  speculator_.RecordBatch(step.batch);
  step.epoch = block_loader_.EndEpoch();
  if (num_steps_in_flight() == 0 && step.batch.copies.empty()) {
    block_loader_.StartLoads(step.epoch, clock_());
  }
  if (!step.needs_previous_results) StartGrammarMasks(step);
  RETURN_IF_ERROR(runner_.SubmitForward(step.batch));
  ++num_submitted_steps_;
  return step.needs_previous_results ? absl::OkStatus() : SubmitSampling(step);
}

absl::Status Scheduler::CompleteOldestStep() {
  ASSIGN_OR_RETURN(const std::span<const SampleResult> results, runner_.WaitForResults());
  UpdateFromOutput(oldest_step(), results);
  block_loader_.CompleteEpoch(oldest_step().epoch, clock_());
  ++totals_.num_steps;
  if (num_steps_in_flight() == 0 || !oldest_step().needs_previous_results) return absl::OkStatus();
  StartGrammarMasks(oldest_step());
  return SubmitSampling(oldest_step());
}

absl::Status Scheduler::SubmitSampling(Step& step) {
  CollectGrammarMasks(step);
  Batch& batch = step.batch;
  AdjustmentWriter writer(batch);
  for (const int sample_index : step.adjusted_sample_indices) {
    const SampleTarget& target = step.sample_targets[sample_index];
    const Sequence* const sequence = FindActiveSequence(target.request_id, target.sequence_index);
    if (sequence == nullptr || target.kind == SampleTarget::Kind::kDiscarded) continue;
    sequence->logits_processor.AdjustSample(
        sample_index, target.position - sequence->request.prompt_length(), writer);
  }
  return runner_.SubmitSampling(batch);
}

// Drafting needs the last sampled token, and the step after a draft needs the accepted count. Steps
// therefore do not overlap if the one in flight has draft tokens or a draft is likely to pay off.
bool Scheduler::MustSyncForSpeculation() {
  return oldest_step().stats.num_draft_tokens > 0 || speculator_.ShouldWaitForTokens(running_);
}

// --- Scheduling

absl::Status Scheduler::ScheduleStep(Step& step) {
  mask_scheduler_.PrepareSequences(running_,
                                   speculator_.CanDraftForcedTokens(std::ssize(running_)));
  const absl::Time now = clock_();
  PrepareRunningSequences();
  RequeueLoadedSequences(now);
  cache_.BeginStep(now);
  if (Sequence* victim = admission_queue_.UpdateStarvedSequence(running_)) PauseSequence(*victim);

  // Running sequences: one token for each decode, then prefill chunks.
  BatchBuilder builder(options_, cache_, step);
  const RunningAllocation allocation = AllocateOrPauseRunning(builder);
  RETURN_IF_ERROR(ProposeDrafts(allocation, builder.budget(), step));
  for (const Chunk& chunk : allocation.chunks) {
    AddToBatch(builder, chunk);
    if (chunk.sequence->draft_state != nullptr) builder.AddDraft(*chunk.sequence);
  }

  // Queued sequences get the token budget that remains after the deferred prefills.
  if (ScheduleDeferredPrefills(builder, allocation.deferred_prefills, now)) {
    AdmitSequences(builder, /*deferred_prefills=*/{}, now);
  }
  admission_queue_.wait_reasons().RecordStep();
  return absl::OkStatus();
}

void Scheduler::PrepareRunningSequences() {
  if (options_.rope_length_rule.recompute_on_crossing) RestartSequencesForRope();
  for (Sequence* sequence : running_) {
    const Prefix prefix = sequence->GetComputedPrefix();
    cache_.DeduplicateBlocks(sequence->block_table, prefix);
    cache_.ReleaseBlocksOutsideWindow(sequence->block_table, prefix);
    sequence->has_computed_prompt =
        sequence->num_computed_tokens >= sequence->request.prompt_length();
  }
}

// Discards the keys and values of each sequence whose length has exceeded original_length.
void Scheduler::RestartSequencesForRope() {
  for (int i = std::ssize(running_) - 1; i >= 0; --i) {
    Sequence& sequence = *running_[i];
    if (sequence.has_extended_rope_kv == sequence.needs_extended_rope()) continue;
    if (!sequence.is_schedulable()) continue;
    if (options_.recomputes_while_running()) {
      ReleaseComputedTokens(sequence);
      sequence.has_extended_rope_kv = true;
    } else {
      SetStage(sequence, Stage::kPaused);
    }
  }
}

// Each tenant's prefills have precedence for two steps, and yield to arrivals in the second. A long
// prompt therefore neither blocks other requests nor starves.
RunningAllocation Scheduler::AllocateOrPauseRunning(BatchBuilder& builder) {
  const bool should_yield = num_submitted_steps_ % 2 == 0;
  const int max_sequences = options_.max_batch_size - admission_queue_.has_starved_sequence();
  while (true) {
    std::vector<Sequence*> selected_sequences;
    std::span<Sequence* const> sequences = running_;
    if (running_.size() > max_sequences) {
      selected_sequences = SelectStepSequences(running_, max_sequences, num_submitted_steps_);
      sequences = selected_sequences;
    }
    PrefillOrder order =
        OrderPrefills(sequences, should_yield, tenant_queues_.num_queued_sequences());
    RunningAllocation allocation = builder.AllocateRunning(sequences, order.immediate);
    if (allocation.failed_sequence == nullptr) {
      if (!order.deferred.empty()) tenant_queues_.RenewPrefillStamp(*order.first_tenant);
      allocation.deferred_prefills = std::move(order.deferred);
      return allocation;
    }
    ReservationPolicy::RecordAllocationFailure(*allocation.failed_sequence);
    Sequence& victim = fair_share_.SelectPoolVictim(running_);
    if (!TryCancelLoadInsteadOfPause(victim)) PauseSequence(victim);
  }
}

// First admits the sequences that may precede `prefills`. Returns false if the step ends early,
// for lack of budget or blocks.
bool Scheduler::ScheduleDeferredPrefills(BatchBuilder& builder, std::span<Sequence* const> prefills,
                                         absl::Time now) {
  if (!prefills.empty()) AdmitSequences(builder, prefills, now);
  for (Sequence* prefill : prefills) {
    if (builder.budget().is_exhausted()) return false;
    const std::optional<Chunk> chunk = builder.AllocateSlots(*prefill);
    if (!chunk) return false;
    AddToBatch(builder, *chunk);
  }
  return true;
}

void Scheduler::AdmitSequences(BatchBuilder& builder, std::span<Sequence* const> deferred_prefills,
                               absl::Time now) {
  AdmissionQueue::Scan scan = admission_queue_.BeginScan(running_, deferred_prefills);
  while (std::optional<AdmissionQueue::Admission> admission =
             admission_queue_.SelectNextSequence(scan, running_, builder.budget())) {
    if (TryBeginLoad(*admission, now) || admission->is_for_load_only) {
      scan.num_unreserved_blocks = reservation_policy_.CountUnreservedBlocks(running_);
      continue;
    }
    Sequence& sequence = *admission->sequence;
    Request& request = sequence.request;
    SetStage(sequence, Stage::kRunning);
    sequence.num_progress_steps = 0;
    sequence.load_history = {};
    sequence.AcquirePrefix(std::move(admission->prefix_match), cache_);
    if (!request.timing.first_scheduled_time) {
      request.timing.first_scheduled_time = now;
      request.num_cached_tokens = sequence.num_computed_tokens;
      cache_.RecordLookup(request.prompt_length(), request.num_cached_tokens);
      output_.first_admissions.push_back(
          {request.id(), request.num_cached_tokens, now,
           admission_queue_.wait_reasons().FindMostFrequentReason(request)});
    }
    AddToBatch(builder, builder.AllocateSlots(sequence).value());  // The blocks are reserved.
  }
}

// While other sequences wait, drafts leave them half of the budget and every unreserved block.
absl::Status Scheduler::ProposeDrafts(const RunningAllocation& allocation,
                                      const TokenBudget& budget, Step& step) {
  if (options_.max_speculative_batch_tokens == 0 || num_steps_in_flight() > 0) {
    return absl::OkStatus();
  }
  std::vector<Sequence*> sequences;
  DraftBuilder::Limits limits = {.max_draft_tokens = budget.num_remaining_tokens()};
  for (const auto& [sequence, num_tokens] : allocation.chunks) {
    if (sequence->is_decoding()) sequences.push_back(sequence);
    limits.num_step_tokens += num_tokens;
  }
  if (tenant_queues_.num_queued_sequences() > 0 || !allocation.deferred_prefills.empty()) {
    limits.max_draft_tokens /= 2;
  } else {
    limits.num_spare_blocks = reservation_policy_.CountUnreservedBlocks(running_);
  }
  DraftBuilder builder(options_, cache_, reservation_policy_, limits);
  return speculator_.ProposeDrafts(sequences, builder, step);
}

// The chunk that completes a prompt also queues the request's other sequences.
void Scheduler::AddToBatch(BatchBuilder& builder, const Chunk& chunk) {
  builder.AddChunk(chunk);
  Request& request = chunk.sequence->request;
  if (chunk.sequence->num_computed_tokens != request.prompt_length()) return;
  for (Sequence& sibling : request.sequences()) {
    if (sibling.stage == Stage::kUnstarted) SetStage(sibling, Stage::kWaiting);
  }
}

// --- Results

void Scheduler::UpdateFromOutput(const Step& step, std::span<const SampleResult> results) {
  totals_.num_computed_tokens += step.stats.num_prefill_tokens + step.stats.num_decode_sequences;
  totals_.num_recomputed_tokens += step.stats.num_recomputed_tokens;
  totals_.num_draft_tokens += step.stats.num_draft_tokens;
  totals_.num_model_draft_tokens += step.stats.num_model_draft_tokens;

  const absl::Time now = clock_();
  output_.tokens.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const SampleTarget& target = step.sample_targets[i];
    Sequence* const sequence = FindActiveSequence(target.request_id, target.sequence_index);
    if (sequence == nullptr) continue;  // The sequence ended while the sample was in flight.
    if (target.kind == SampleTarget::Kind::kDiscarded) continue;
    if (target.kind == SampleTarget::Kind::kPromptLogprob) {
      output_.prompt_logprobs.push_back({target.request_id, results[i]});
    } else if (target.kind == SampleTarget::Kind::kToken || AcceptDraftToken(*sequence, target)) {
      RecordToken(*sequence, results[i], now);
    }
  }
  FreeRejectedDraftBlocks(step);
}

// A step with drafts is the only one in flight, so no batch uses those blocks.
void Scheduler::FreeRejectedDraftBlocks(const Step& step) {
  for (const int sample_index : step.drafted_sample_indices) {
    const SampleTarget& target = step.sample_targets[sample_index];
    Sequence* const sequence = FindActiveSequence(target.request_id, target.sequence_index);
    if (sequence == nullptr) continue;
    cache_.FreeUnusedBlocks(sequence->block_table,
                            std::max(sequence->num_computed_tokens, target.position));
  }
}

// If the draft token equals the token sampled for its position, counts it as computed, marks the
// sample after it as in flight, and returns true.
bool Scheduler::AcceptDraftToken(Sequence& sequence, const SampleTarget& target) {
  if (sequence.length() != target.position || sequence.tokens.back() != target.draft_token) {
    return false;
  }
  sequence.max_computed_tokens = ++sequence.num_computed_tokens;
  ++sequence.num_tokens_in_flight;
  ++totals_.num_accepted_tokens;
  const Draft& draft = sequence.draft_state->draft;
  totals_.num_model_accepted_tokens +=
      draft.is_from_model[target.position - 1 - draft.first_position];
  return true;
}

void Scheduler::RecordToken(Sequence& sequence, const SampleResult& sample, absl::Time now) {
  Request& request = sequence.request;
  output_.tokens.emplace_back(request.id(), sequence.index, FinishReason::kNone, now, sample);
  // The output processor fails the request, unless this position follows a stop string.
  if (sample.chosen.token == kNoToken) return FinishSequence(sequence);

  if (!request.params().CanStopOnText()) ++totals_.num_generated_tokens;
  if (!request.timing.first_token_time) request.timing.first_token_time = now;
  request.timing.last_token_time = now;
  speculator_.RecordToken(sequence, sample.chosen.token);
  const FinishReason finish_reason = sequence.AppendToken(sample.chosen.token);
  if (finish_reason == FinishReason::kNone) return;
  output_.tokens.back().finish_reason = finish_reason;
  ReservationPolicy::RecordOutputLength(sequence);
  FinishSequence(sequence);
}

void Scheduler::ApplyFeedback(const OutputFeedback& feedback) {
  totals_.num_generated_tokens += feedback.num_confirmed_tokens;
  for (const OutputFeedback::StopStringMatch& match : feedback.stop_string_matches) {
    Sequence* const sequence = FindActiveSequence(match.request_id, match.sequence_index);
    if (sequence == nullptr) continue;
    // Excludes later tokens from the output length estimate and from the cached partial block.
    sequence->TruncateOutput(match.num_output_tokens);
    ReservationPolicy::RecordOutputLength(*sequence);
    FinishSequence(*sequence);
  }
  for (const RequestId id : feedback.failed_requests) RemoveRequest(id);
}

// --- Request life cycle

void Scheduler::AddRequest(std::unique_ptr<Request> request) {
  ++totals_.num_added_requests;
  request->SetRopeLengthRule(options_.rope_length_rule);
  tenant_queues_.AddRequest(*request);
  admission_queue_.wait_reasons().AddRequest(*request);
  SetStage(request->sequences().front(), Stage::kWaiting);
  const RequestId id = request->id();
  requests_.emplace(id, std::move(request));
}

void Scheduler::AbortRequest(RequestId id, const absl::Status& status) {
  const auto entry = requests_.find(id);
  if (entry == requests_.end()) return;
  SchedulerOutput::Abort& abort = output_.aborts.emplace_back(id, status, clock_());
  if (Request& request = *entry->second; !request.timing.first_scheduled_time) {
    Sequence& sequence = request.sequences().front();
    if (sequence.stage == Stage::kLoading) RequeueLoadingSequence(sequence);
    abort.wait_reason = admission_queue_.wait_reasons().FindMostFrequentReason(request);
  }
  RemoveRequest(id);
}

void Scheduler::AbortAllRequests(const absl::Status& status) {
  for (auto entry = requests_.begin(); entry != requests_.end();) {
    AbortRequest(entry++->first, status);
  }
}

Sequence* Scheduler::FindActiveSequence(RequestId id, int sequence_index) {
  const auto entry = requests_.find(id);
  if (entry == requests_.end()) return nullptr;
  Sequence& sequence = entry->second->sequences()[sequence_index];
  return sequence.stage == Stage::kFinished ? nullptr : &sequence;
}

void Scheduler::PauseSequence(Sequence& sequence) {
  SetStage(sequence, Stage::kPaused);
  ++sequence.pause_count;
  ++totals_.num_pauses;
  output_.pauses.push_back({sequence.request.id()});
}

void Scheduler::FinishSequence(Sequence& sequence) {
  SetStage(sequence, Stage::kFinished);
  Request& request = sequence.request;
  if (++request.num_finished_sequences == request.params().num_sequences) {
    RemoveRequest(request.id());
  }
}

void Scheduler::RemoveRequest(RequestId id) {
  const auto entry = requests_.extract(id);
  if (entry.empty()) return;
  ++totals_.num_completed_requests;
  for (Sequence& sequence : entry.mapped()->sequences()) SetStage(sequence, Stage::kFinished);
  tenant_queues_.RemoveRequest(*entry.mapped());
}

void Scheduler::ReleaseComputedTokens(Sequence& sequence) {
  cache_.ReleaseBlocks(sequence.block_table, sequence.GetComputedPrefix());
  sequence.num_computed_tokens = 0;
  sequence.has_computed_prompt = false;
}

// Keeps running_, the queues and the block table consistent with the stage.
void Scheduler::SetStage(Sequence& sequence, Stage stage) {
  if (sequence.stage == stage) return;
  if (sequence.stage == Stage::kRunning) {
    std::erase(running_, &sequence);
    ReleaseComputedTokens(sequence);
    sequence.draft_state.reset();
    sequence.is_waiting_for_mask = false;
  }
  if (sequence.stage == Stage::kLoading) {
    speculator_.RecordLoadedBlocks(block_loader_.EndLoad(sequence));
    ReleaseComputedTokens(sequence);
  }
  if (IsQueued(sequence.stage)) admission_queue_.RemoveSequence(sequence);
  tenant_queues_.RecordStageChange(sequence, stage);
  sequence.stage = stage;
  if (stage == Stage::kRunning) running_.push_back(&sequence);
}

}  // namespace caravan
