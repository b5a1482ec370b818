#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "scheduler/options.h"
#include "scheduler/request.h"
#include "scheduler/speculation/step_cost_model.h"

namespace caravan {

// Weighs the time that draft tokens save against the time that they cost. Every cost and gain is in
// units of the target's one-token step.
class DraftPolicy {
 public:
  explicit DraftPolicy(const SchedulerOptions& options);

  // The expected time saved by a draft token that is accepted with `probability`, less the cost of
  // verifying it in a step that has `num_sequences` decoding and `num_step_tokens` without it.
  double ComputeGain(double probability, int num_sequences, int num_step_tokens) const {
    return probability * GetCostPerToken(num_sequences) -
           target_costs_.GetMarginalCost(num_step_tokens);
  }

  // The cost of a step of the draft model. 0 for no tokens.
  double GetModelCost(int num_tokens) const;

  // True if the draft model, with an acceptance of `probability`, is expected to save more over the
  // rest of `sequence` than its `num_uncomputed_tokens` cost.
  bool IsModelProfitable(const Sequence& sequence, int num_uncomputed_tokens, double probability,
                         int num_sequences) const;

  // A probe runs the draft model to measure its acceptance and its latency while it is not
  // profitable. Probes take 1% of the decoding time, in bursts that share one catch-up.
  bool CanProbeModel(const Sequence& sequence, int num_uncomputed_tokens, int num_sequences) const;

  // `has_caught_up` is false for a step that computed only part of a context.
  void RecordModelStep(int num_tokens, bool has_caught_up, absl::Duration latency);

  // Call for each step that has only decode and draft tokens. `latency` excludes the draft model.
  void RecordTargetStep(int num_sequences, int num_draft_tokens, absl::Duration latency);

  // Call when a step's drafts are complete. `expected_tokens` is the sum over its draft tokens of
  // the probability of their acceptance.
  void RecordDrafts(int num_sequences, int num_draft_tokens, double expected_tokens);

 private:
  // A token is worth the time that it takes on average, which speculation itself reduces.
  double GetCostPerToken(int num_sequences) const {
    const double speedup = std::max(1.0, mean_tokens_ / mean_cost_);
    return target_costs_.GetCost(num_sequences) / num_sequences / speedup;
  }

  // `cost_ratio` is the cost of the draft model's one-token step.
  bool HasNetGain(const Sequence& sequence, int num_uncomputed_tokens, double probability,
                  int num_sequences, double cost_ratio) const;

  const int max_batch_tokens_;
  StepCostModel target_costs_;
  StepCostModel model_costs_;
  double step_model_cost_ = 0;  // Since the last RecordDrafts.
  double probe_credit_ = 0;     // Negative during and after a burst.

  // Moving averages per step, relative to a step without drafts.
  double mean_tokens_ = 1;
  double mean_cost_ = 1;
};

}  // namespace caravan
