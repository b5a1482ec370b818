// The methods of Scheduler that compute a step's grammar masks.

#include <vector>

#include "scheduler/constraints/sequence_matcher.h"
#include "scheduler/scheduler.h"

namespace caravan {

void Scheduler::StartGrammarMasks(const Step& step) {
  std::vector<MaskScheduler::SampledSequence> sequences;
  for (const auto [sample_index, num_draft_tokens] : step.constrained_samples) {
    const SampleTarget& target = step.sample_targets[sample_index];
    Sequence* const sequence = FindActiveSequence(target.request_id, target.sequence_index);
    if (sequence == nullptr) continue;
    const int draft_index = step.batch.samples[sample_index].token_index + 1;
    sequences.push_back(
        {sequence, std::span(step.batch.tokens).subspan(draft_index, num_draft_tokens)});
  }
  mask_scheduler_.StartMasks(sequences);
}

// Aborts each request whose matcher has failed, and discards the samples whose masks are late.
void Scheduler::CollectGrammarMasks(Step& step) {
  mask_scheduler_.WaitForMasks();
  for (const auto [sample_index, num_draft_tokens] : step.constrained_samples) {
    const SampleTarget& target = step.sample_targets[sample_index];
    Sequence* const sequence = FindActiveSequence(target.request_id, target.sequence_index);
    if (sequence == nullptr) continue;
    const SequenceMatcher& matcher = *sequence->logits_processor.matcher();
    if (matcher.HasMasks(num_draft_tokens)) continue;
    if (const absl::Status error = matcher.GetError(); !error.ok()) {
      AbortRequest(target.request_id, error);
      continue;
    }
    for (SampleTarget& late_target :
         std::span(step.sample_targets).subspan(sample_index, 1 + num_draft_tokens)) {
      late_target.kind = SampleTarget::Kind::kDiscarded;
    }
    // The last token keeps its slot, to which a later step writes the same key and value again.
    --sequence->num_tokens_in_flight;
    --sequence->num_computed_tokens;
    sequence->RequirePrecomputedMasks();
    if (sequence->draft_state != nullptr) sequence->draft_state->draft = {};
  }
}

}  // namespace caravan
