#include "scheduler/speculation/model_proposer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"

namespace caravan {
namespace {

// Bounds the copies that accumulate while the draft model is not in use.
constexpr int kMaxPendingCopies = 1024;

}  // namespace

ModelProposer::ModelProposer(const SchedulerOptions& options, const KvCache& cache)
    : options_(options),
      model_(*options.draft_model),
      cache_(cache),
      tokens_per_block_(options.cache.tokens_per_block),
      blocks_(options.cache.num_device_blocks + options.cache.num_host_blocks) {}

int ModelProposer::CountUncomputedTokens(const Sequence& sequence) const {
  return sequence.length() - FindFirstInvalidPosition(sequence);
}

// Counts beyond num_computed_tokens are stale: they may include rejected draft tokens.
int ModelProposer::FindFirstInvalidPosition(const Sequence& sequence) const {
  const BlockTable& table = sequence.block_table;
  for (int i = table.num_released_blocks; i * tokens_per_block_ < sequence.num_computed_tokens;
       ++i) {
    const int num_valid_slots = blocks_[table.blocks[i]].num_valid_slots;
    if (num_valid_slots == tokens_per_block_) continue;
    return std::min(i * tokens_per_block_ + num_valid_slots, sequence.num_computed_tokens);
  }
  return sequence.num_computed_tokens;
}

// Returns the end of the draft if no later full block is valid.
int ModelProposer::FindNextValidBlockPosition(const Sequence& sequence, int start_position) const {
  for (int i = start_position / tokens_per_block_ + 1;
       (i + 1) * tokens_per_block_ <= sequence.num_computed_tokens; ++i) {
    if (blocks_[sequence.block_table.blocks[i]].num_valid_slots == tokens_per_block_) {
      return i * tokens_per_block_;
    }
  }
  return sequence.draft_end_position();
}

void ModelProposer::RecordCopies(std::span<const BlockCopy> copies) {
  for (const BlockCopy& copy : copies) {
    const int num_valid_slots =
        pending_copies_.size() < kMaxPendingCopies ? blocks_[copy.source].num_valid_slots : 0;
    blocks_[copy.destination].num_valid_slots = num_valid_slots;
    if (num_valid_slots > 0) pending_copies_.push_back(copy);
  }
}

void ModelProposer::RecordTargetBatch(const Batch& batch) {
  for (const int slot : batch.slot_mapping) {
    BlockState& block = blocks_[slot / tokens_per_block_];
    if (block.write_step == step_index_) continue;
    block.num_valid_slots = std::min(block.num_valid_slots, slot % tokens_per_block_);
  }
  ++step_index_;
}

absl::StatusOr<std::vector<TokenLogprob>> ModelProposer::ProposeTokens(
    std::span<Sequence* const> sequences) {
  batch_.Clear();
  batch_.copies = std::exchange(pending_copies_, {});
  AdjustmentWriter writer(batch_);
  std::vector<int> sampled_indices;  // In `sequences`.
  for (int i = 0; i < std::ssize(sequences) && num_step_tokens() < options_.max_num_tokens; ++i) {
    Sequence& sequence = *sequences[i];
    if (!AddChunk(sequence)) continue;
    sampled_indices.push_back(i);
    SamplingRequest& sample = batch_.samples.emplace_back(
        sequence.MakeSamplingRequest(num_step_tokens() - 1, sequence.draft_end_position()));
    sample.top_logprobs = 0;
    sequence.logits_processor.AdjustDraftModelSample(sample, sequence.draft_state->draft.tokens,
                                                     writer);
  }
  if (model_.vocab_size < model_.target_vocab_size) RemoveAdjustmentsOutsideVocabulary();
  // A draft model with a larger vocabulary reads past the end of the last bitmask.
  if (!batch_.token_bitmasks.empty() && model_.vocab_size > model_.target_vocab_size) {
    batch_.token_bitmasks.resize(batch_.token_bitmasks.size() +
                                 GetBitmaskWordCount(model_.vocab_size - model_.target_vocab_size));
  }

  ASSIGN_OR_RETURN(const std::span<const SampleResult> results, model_.run_step(batch_));
  std::vector<TokenLogprob> proposals(sequences.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].chosen.token < model_.target_vocab_size) {
      proposals[sampled_indices[i]] = results[i].chosen;
    }
  }
  return proposals;
}

// The draft model attends only to the blocks that the target's sliding window has retained, so its
// block table and first_position start after the released blocks. RoPE has the true positions.
bool ModelProposer::AddChunk(Sequence& sequence) {
  Draft& draft = sequence.draft_state->draft;
  const BlockTable& table = sequence.block_table;
  const int start_position =
      draft.model_position ? *draft.model_position : FindFirstInvalidPosition(sequence);
  const int end_position = std::min(FindNextValidBlockPosition(sequence, start_position),
                                    start_position + options_.max_num_tokens - num_step_tokens());
  batch_.sequences.push_back(
      {.first_token_index = num_step_tokens(),
       .num_tokens = end_position - start_position,
       .first_position = start_position - table.num_released_blocks * tokens_per_block_,
       .block_table_offset = static_cast<int>(batch_.block_tables.size())});
  batch_.block_tables.append_range(std::span(table.blocks).subspan(table.num_released_blocks));
  for (int position = start_position; position < end_position; ++position) {
    const int slot = cache_.GetSlot(table, position);
    batch_.tokens.push_back(position < sequence.length()
                                ? sequence.tokens[position]
                                : draft.tokens[position - sequence.length()]);
    batch_.positions.push_back(position);
    batch_.slot_mapping.push_back(slot);
    blocks_[slot / tokens_per_block_] = {slot % tokens_per_block_ + 1, step_index_};
  }
  draft.model_position = end_position;
  return end_position == sequence.draft_end_position();
}

void ModelProposer::RemoveAdjustmentsOutsideVocabulary() {
  const auto is_outside = [&](const LogitAdjustment& adjustment) {
    return adjustment.token >= model_.vocab_size;
  };
  for (SamplingRequest& sample : batch_.samples) {
    for (AdjustmentRange* range :
         {&sample.adjustments.request_range, &sample.adjustments.sequence_range}) {
      // Samples may share a range, so its elements are reordered and never overwritten.
      const auto adjustments =
          std::span(batch_.adjustments).subspan(range->offset, range->num_adjustments);
      range->num_adjustments -=
          std::ssize(std::ranges::partition(adjustments, std::not_fn(is_outside)));
    }
  }
}

}  // namespace caravan
