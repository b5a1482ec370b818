#include "tests/scheduler/fake_draft_model.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "base/numbers.h"
#include "base/status.h"

namespace caravan {

DraftModel FakeDraftModel::MakeOptions(FakeDraftModel* model) {
  return {.run_step = std::bind_front(&FakeDraftModel::RunStep, model),
          .vocab_size = FakeRunner::GetVocabulary().vocab_size(),
          .target_vocab_size = FakeRunner::GetVocabulary().vocab_size(),
          .max_seq_len = INT_MAX,
          .memory_bound_tokens = 4};
}

FakeDraftModel::FakeDraftModel(const SchedulerOptions& options, const FakeRunner& target)
    : options_(options),
      target_(target),
      slots_((options.cache.num_device_blocks + options.cache.num_host_blocks) *
             options.cache.tokens_per_block) {}

absl::StatusOr<std::span<const SampleResult>> FakeDraftModel::RunStep(const Batch& batch) {
  if (target_.num_steps_in_flight() > 0 || batch.tokens.empty() ||
      std::ranges::max(batch.positions) >= options_.draft_model->max_seq_len) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "a draft step is empty, exceeds max_seq_len, or overlaps %d of the target's steps",
        target_.num_steps_in_flight()));
  }
  RETURN_IF_ERROR(target_.CheckLimits(batch));
  ++num_steps;
  num_computed_tokens += std::ssize(batch.tokens);
  num_copies += std::ssize(batch.copies);
  RETURN_IF_ERROR(WriteSlots(batch));

  results_.clear();
  for (const BatchSequence& sequence : batch.sequences) {
    ASSIGN_OR_RETURN(const FakeRunner::Slot slot, AttendToSlots(batch, sequence));
    const auto sample =
        std::ranges::find(batch.samples, sequence.first_token_index + sequence.num_tokens - 1,
                          &SamplingRequest::token_index);
    if (sample == batch.samples.end()) continue;
    TokenLogprob& proposal =
        results_.emplace_back(FakeRunner::SampleToken(batch, *sample, slot)).chosen;
    proposal.logprob = std::log(0.7F);
    if (ToUniformFloat(Mix64(slot.hash + 1)) >= accuracy) {
      proposal.token = (proposal.token + 1) % FakeRunner::kVocabSize;
    }
  }
  if (step_callback) step_callback(batch);
  return results_;
}

absl::Status FakeDraftModel::WriteSlots(const Batch& batch) {
  const int block_size = options_.cache.tokens_per_block;
  for (const BlockCopy& copy : batch.copies) {
    std::copy_n(&slots_.at(copy.source * block_size), block_size,
                &slots_.at(copy.destination * block_size));
  }
  for (size_t i = 0; i < batch.tokens.size(); ++i) {
    Slot& slot = slots_.at(batch.slot_mapping[i]);
    if (slot.write_step == num_steps) {
      return absl::InternalError(
          absl::StrFormat("the draft model writes slot %d twice", batch.slot_mapping[i]));
    }
    slot = {batch.tokens[i], batch.positions[i], target_.step_index(), num_steps};
  }
  return absl::OkStatus();
}

// The target has not yet computed the tokens that were drafted in this step.
absl::StatusOr<FakeRunner::Slot> FakeDraftModel::AttendToSlots(const Batch& batch,
                                                               const BatchSequence& sequence) {
  const int block_size = options_.cache.tokens_per_block;
  const int position_offset = batch.positions[sequence.first_token_index] - sequence.first_position;
  FakeRunner::Slot result;
  for (int i = 0; i < sequence.first_position + sequence.num_tokens; ++i) {
    const int slot_index =
        batch.block_tables.at(sequence.block_table_offset + i / block_size) * block_size +
        i % block_size;
    const Slot& slot = slots_.at(slot_index);
    const FakeRunner::Slot& target_slot = target_.GetSlot(slot_index);
    if (slot.position != position_offset + i ||
        (slot.target_step != target_.step_index() && slot.token != target_slot.token)) {
      return absl::InternalError(absl::StrFormat(
          "the draft model's slot %d has token %d at position %d, expected %d at %d", slot_index,
          slot.token, slot.position, target_slot.token, position_offset + i));
    }
    result = FakeRunner::MakeSlot(slot.token, i == 0 ? target_slot.previous_hash : result.hash);
  }
  return result;
}

}  // namespace caravan
