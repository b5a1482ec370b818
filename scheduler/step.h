#pragma once

#include <vector>

#include "kernels/batch.h"
#include "scheduler/request_params.h"
#include "scheduler/stats.h"

namespace caravan {

// Identifies the destination of a sample's result by id, because the request may end before the
// result arrives.
struct SampleTarget {
  enum class Kind {
    kToken,
    kPromptLogprob,
    kTokenAfterDraft,  // Valid only if `draft_token` is accepted at `position` - 1.
    kDiscarded,        // The grammar's mask was late.
  };

  RequestId request_id;
  int sequence_index;
  Kind kind;
  int position;  // Of the sampled token in its sequence.
  TokenId draft_token = kNoToken;
};

// The sample of a constrained sequence's next token. Those of its draft tokens follow it.
struct ConstrainedSample {
  int sample_index;
  int num_draft_tokens = 0;
};

// A batch, and what the scheduler needs in order to sample it and record its results.
struct Step {
  // Keeps the vectors' capacity.
  void Clear() {
    batch.Clear();
    sample_targets.clear();
    adjusted_sample_indices.clear();
    constrained_samples.clear();
    drafted_sample_indices.clear();
    needs_previous_results = false;
    stats = {};
  }

  Batch batch;
  std::vector<SampleTarget> sample_targets;  // [batch.samples]
  // The samples whose logit adjustments must be added to `batch` before SubmitSampling.
  std::vector<int> adjusted_sample_indices;
  std::vector<ConstrainedSample> constrained_samples;
  std::vector<int> drafted_sample_indices;  // The first sample of each sequence that has a draft.
  // True if an adjustment of adjusted_sample_indices depends on a token that the previous step
  // samples.
  bool needs_previous_results = false;
  int64_t epoch = 0;  // Of the BlockDirectory, which the step completes.
  StepStats stats;
};

}  // namespace caravan
