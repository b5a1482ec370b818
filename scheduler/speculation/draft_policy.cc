#include "scheduler/speculation/draft_policy.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "scheduler/tenant_queues.h"

namespace caravan {
namespace {

constexpr int kMaxModeledTokens = 128;
// The cost of the draft model's one-token step, until both models have been timed.
constexpr double kInitialModelCost = 0.1;
// A probe is useful only if the draft model would be profitable at this acceptance.
constexpr double kProbedAcceptance = 0.75;
constexpr double kProbeTimeFraction = 0.01;
constexpr double kProbeBurstCost = 1;
constexpr double kSpeedupLearningRate = 0.1;

// An output that has exceeded its tenant's mean is expected to double.
double EstimateRemainingTokens(const Sequence& sequence) {
  const double num_tokens = sequence.num_output_tokens();
  return std::min<double>(
      sequence.request.max_length() - sequence.length(),
      std::max(sequence.request.tenant->estimated_output_tokens - num_tokens, num_tokens));
}

}  // namespace

DraftPolicy::DraftPolicy(const SchedulerOptions& options)
    : max_batch_tokens_(options.max_speculative_batch_tokens),
      target_costs_(options.memory_bound_tokens, kMaxModeledTokens),
      model_costs_(options.draft_model ? options.draft_model->memory_bound_tokens : 1,
                   kMaxModeledTokens) {}

double DraftPolicy::GetModelCost(int num_tokens) const {
  if (num_tokens == 0) return 0;
  const std::optional<double> model_seconds = model_costs_.seconds_per_cost();
  const std::optional<double> target_seconds = target_costs_.seconds_per_cost();
  return model_costs_.GetCost(num_tokens) *
         (model_seconds && target_seconds ? *model_seconds / *target_seconds : kInitialModelCost);
}

// Counts drafts of one token, which underestimates the gain.
bool DraftPolicy::HasNetGain(const Sequence& sequence, int num_uncomputed_tokens,
                             double probability, int num_sequences, double cost_ratio) const {
  const int num_drafts = std::clamp(max_batch_tokens_ - num_sequences, 1, num_sequences);
  const double gain_per_step = probability * GetCostPerToken(num_sequences) -
                               target_costs_.GetMarginalCost(num_sequences) -
                               cost_ratio * model_costs_.GetCost(num_drafts) / num_drafts;
  const double num_steps = EstimateRemainingTokens(sequence) / (1 + probability);
  const double catch_up_cost =
      cost_ratio * (model_costs_.GetCost(std::max(1, num_uncomputed_tokens)) - 1);
  return num_steps * gain_per_step > catch_up_cost;
}

bool DraftPolicy::IsModelProfitable(const Sequence& sequence, int num_uncomputed_tokens,
                                    double probability, int num_sequences) const {
  return HasNetGain(sequence, num_uncomputed_tokens, probability, num_sequences, GetModelCost(1));
}

// The measured cost may be outdated too, and only a probe can correct it.
bool DraftPolicy::CanProbeModel(const Sequence& sequence, int num_uncomputed_tokens,
                                int num_sequences) const {
  const double min_credit = num_uncomputed_tokens <= 2 ? -kProbeBurstCost : 0;
  return probe_credit_ - GetModelCost(num_uncomputed_tokens) >= min_credit &&
         HasNetGain(sequence, num_uncomputed_tokens, kProbedAcceptance, num_sequences,
                    std::min(GetModelCost(1), kInitialModelCost));
}

void DraftPolicy::RecordModelStep(int num_tokens, bool has_caught_up, absl::Duration latency) {
  const double cost = GetModelCost(num_tokens);
  step_model_cost_ += cost;
  probe_credit_ = std::max(probe_credit_ - cost, -kProbeBurstCost);
  if (has_caught_up) probe_credit_ = std::min(probe_credit_, 0.0);
  model_costs_.RecordStep(num_tokens, /*num_sequences=*/1, latency);
}

void DraftPolicy::RecordTargetStep(int num_sequences, int num_draft_tokens,
                                   absl::Duration latency) {
  target_costs_.RecordStep(num_sequences + num_draft_tokens, num_sequences, latency);
  probe_credit_ += kProbeTimeFraction * target_costs_.GetCost(num_sequences);
}

void DraftPolicy::RecordDrafts(int num_sequences, int num_draft_tokens, double expected_tokens) {
  const double base_cost = target_costs_.GetCost(num_sequences);
  // A long catch-up does not recur, so it must not raise the value of later tokens.
  const double model_cost = std::min(std::exchange(step_model_cost_, 0), base_cost);
  const double cost = target_costs_.GetCost(num_sequences + num_draft_tokens) + model_cost;
  mean_tokens_ += kSpeedupLearningRate * (1 + expected_tokens / num_sequences - mean_tokens_);
  mean_cost_ += kSpeedupLearningRate * (cost / base_cost - mean_cost_);
}

}  // namespace caravan
