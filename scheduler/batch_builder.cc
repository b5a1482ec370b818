#include "scheduler/batch_builder.h"

#include <algorithm>

namespace caravan {

BatchBuilder::BatchBuilder(const SchedulerOptions& options, KvCache& cache, Step& step)
    : options_(options),
      cache_(cache),
      step_(step),
      batch_(step.batch),
      budget_(options, /*num_decode_sequences=*/0) {
  step_.Clear();
}

RunningAllocation BatchBuilder::AllocateRunning(std::span<Sequence* const> running,
                                                std::span<Sequence* const> prefills) {
  budget_ = TokenBudget(options_, std::ranges::count_if(running, &Sequence::is_decoding));
  RunningAllocation allocation;
  allocation.chunks.reserve(running.size());
  const auto fail_allocation = [&](Sequence* failed_sequence) {
    // A pause changes the budget, so the retry may give a prefill a smaller chunk.
    for (const auto& [sequence, num_tokens] : allocation.chunks) {
      if (sequence->is_decoding()) continue;
      cache_.FreeUnusedBlocks(sequence->block_table, sequence->num_computed_tokens);
    }
    return RunningAllocation{.failed_sequence = failed_sequence};
  };
  for (Sequence* sequence : running) {
    if (!sequence->is_decoding() || !sequence->is_schedulable() || sequence->is_waiting_for_mask)
      continue;
    if (!cache_.AllocateBlocks(sequence->block_table, sequence->length())) {
      return fail_allocation(sequence);
    }
    allocation.chunks.push_back({sequence, 1});
  }
  for (Sequence* sequence : prefills) {
    if (budget_.is_exhausted()) break;
    const std::optional<Chunk> chunk = AllocateSlots(*sequence);
    if (!chunk) return fail_allocation(sequence);
    allocation.chunks.push_back(*chunk);
  }
  return allocation;
}

std::optional<Chunk> BatchBuilder::AllocateSlots(Sequence& sequence) {
  const int num_tokens = budget_.ConsumeTokens(sequence);
  if (!cache_.AllocateBlocks(sequence.block_table, sequence.num_computed_tokens + num_tokens)) {
    return std::nullopt;
  }
  return Chunk{&sequence, num_tokens};
}

void BatchBuilder::AddChunk(const Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  Request& request = sequence.request;
  RecordChunkStats(chunk);

  batch_.sequences.push_back({.first_token_index = static_cast<int>(batch_.tokens.size()),
                              .num_tokens = chunk.num_tokens,
                              .first_position = sequence.num_computed_tokens,
                              .block_table_offset = static_cast<int>(batch_.block_tables.size()),
                              .rope_length = sequence.rope_length(),
                              .adapter = request.params().adapter_slot()});
  batch_.block_tables.append_range(sequence.block_table.blocks);
  const int end_position = sequence.num_computed_tokens + chunk.num_tokens;
  for (int position = sequence.num_computed_tokens; position < end_position; ++position) {
    const bool is_in_flight = position >= sequence.tokens.size();
    AddInputToken(sequence, position,
                  is_in_flight ? ~sequence.last_sample_index : sequence.tokens[position]);
  }
  sequence.num_computed_tokens = end_position;
  if (end_position > sequence.max_computed_tokens) {
    sequence.max_computed_tokens = end_position;
    ++sequence.num_progress_steps;
  }

  // Blocks are cached when they are scheduled, so a sequence admitted later in this step reuses
  // them: a prefix that arrives in many requests at once is computed once, and delays none of them.
  cache_.CacheFullBlocks(sequence.block_table, sequence.GetComputedPrefix());

  AddPromptLogprobSamples(request);
  if (end_position < sequence.length()) return;
  if (end_position > request.prompt_length()) {
    AddNextTokenSample(sequence);
  } else {
    request.CreateAllSequences();
    for (Sequence& sibling : request.sequences()) AddNextTokenSample(sibling);
  }
}

void BatchBuilder::AddDraft(const Sequence& sequence) {
  const std::span<const TokenId> draft = sequence.draft_state->draft.tokens;
  if (draft.empty()) return;
  step_.drafted_sample_indices.push_back(sequence.last_sample_index);
  int position = sequence.num_computed_tokens;
  for (const TokenId draft_token : draft) {
    AddInputToken(sequence, position, draft_token);
    AddSample(sequence, SampleTarget::Kind::kTokenAfterDraft, ++position, draft_token);
  }
  if (sequence.logits_processor.matcher() != nullptr) {
    step_.constrained_samples.back().num_draft_tokens = std::ssize(draft);
  }
  budget_.ConsumeDraftTokens(std::ssize(draft));
  batch_.sequences.back().num_tokens += std::ssize(draft);
  step_.stats.num_draft_tokens += std::ssize(draft);
  step_.stats.num_model_draft_tokens +=
      std::ranges::count(sequence.draft_state->draft.is_from_model, true);
}

void BatchBuilder::AddInputToken(const Sequence& sequence, int position, TokenId token) {
  batch_.tokens.push_back(token);
  batch_.positions.push_back(position);
  batch_.slot_mapping.push_back(cache_.GetSlot(sequence.block_table, position));
}

void BatchBuilder::AddPromptLogprobSamples(Request& request) {
  const BatchSequence& entry = batch_.sequences.back();
  while (const std::optional<int> position = request.GetNextPromptLogprobPosition()) {
    if (*position >= entry.first_position + entry.num_tokens) return;
    batch_.samples.push_back(
        {.token_index = entry.first_token_index + *position - entry.first_position,
         .forced_token = request.params().prompt[*position + 1],
         .top_logprobs = request.params().num_prompt_logprobs});
    step_.sample_targets.push_back(
        {request.id(), /*sequence_index=*/0, SampleTarget::Kind::kPromptLogprob, *position + 1});
    request.AdvancePromptLogprobPosition();
  }
}

void BatchBuilder::AddNextTokenSample(Sequence& sequence) {
  if (sequence.num_tokens_in_flight > 0 && sequence.logits_processor.needs_last_token()) {
    step_.needs_previous_results = true;
  }
  sequence.last_sample_index = static_cast<int>(batch_.samples.size());
  if (sequence.logits_processor.matcher() != nullptr) {
    step_.constrained_samples.push_back({sequence.last_sample_index});
  }
  AddSample(sequence, SampleTarget::Kind::kToken, sequence.length(), kNoToken);
  ++sequence.num_tokens_in_flight;
}

void BatchBuilder::AddSample(const Sequence& sequence, SampleTarget::Kind kind, int position,
                             TokenId draft_token) {
  const Request& request = sequence.request;
  if (sequence.logits_processor.is_enabled()) {
    step_.adjusted_sample_indices.push_back(static_cast<int>(batch_.samples.size()));
  }
  step_.sample_targets.push_back({request.id(), sequence.index, kind, position, draft_token});
  batch_.samples.push_back(sequence.MakeSamplingRequest(std::ssize(batch_.tokens) - 1, position));
}

// Call before the chunk advances num_computed_tokens.
void BatchBuilder::RecordChunkStats(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  StepStats& stats = step_.stats;
  if (sequence.is_decoding()) {
    ++stats.num_decode_sequences;
  } else {
    ++stats.num_prefill_sequences;
    stats.num_prefill_tokens += chunk.num_tokens;
  }
  stats.num_recomputed_tokens +=
      std::clamp(sequence.max_computed_tokens - sequence.num_computed_tokens, 0, chunk.num_tokens);
}

}  // namespace caravan
