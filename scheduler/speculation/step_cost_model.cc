#include "scheduler/speculation/step_cost_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace caravan {
namespace {

// The variance of a latency ratio, as a multiple of that of a marginal cost's estimate.
constexpr double kNoiseVarianceRatio = 12;
// Limits the effect of a step that was preempted.
constexpr double kMaxLogRatioError = 0.3;
// A cost that is too high prevents the steps that would correct it, so it decays to the roofline.
constexpr double kPriorWeightPerStep = 0.001;
constexpr int kLatencyWindowSteps = 12;

}  // namespace

StepCostModel::StepCostModel(int memory_bound_tokens, int max_tokens) {
  // A smooth maximum of the times for memory and for arithmetic.
  const auto compute_roofline = [&](int num_tokens) {
    return std::cbrt(1 + std::pow(static_cast<double>(num_tokens) / memory_bound_tokens, 3));
  };
  for (int num_tokens = 1; num_tokens <= std::max(2, max_tokens); ++num_tokens) {
    costs_.push_back(compute_roofline(num_tokens) / compute_roofline(1));
  }
  std::adjacent_difference(costs_.begin(), costs_.end(), std::back_inserter(prior_marginal_costs_));
  marginal_costs_ = prior_marginal_costs_;
}

double StepCostModel::GetCost(int num_tokens) const {
  const int num_extra_tokens = std::max<int>(0, num_tokens - std::ssize(costs_));
  return costs_[num_tokens - num_extra_tokens - 1] + num_extra_tokens * marginal_costs_.back();
}

void StepCostModel::RecordStep(int num_tokens, int num_sequences, absl::Duration latency) {
  if (latency <= absl::ZeroDuration()) return;
  const Measurement current = {num_tokens, num_sequences, absl::ToDoubleSeconds(latency)};
  if (previous_.num_sequences == num_sequences) {
    if (previous_.num_tokens < num_tokens) FitMarginalCosts(previous_, current);
    if (previous_.num_tokens > num_tokens) FitMarginalCosts(current, previous_);
  }
  previous_ = current;
  for (size_t i = 0; i < marginal_costs_.size(); ++i) {
    marginal_costs_[i] += kPriorWeightPerStep * (prior_marginal_costs_[i] - marginal_costs_[i]);
  }
  std::partial_sum(marginal_costs_.begin(), marginal_costs_.end(), costs_.begin());

  // A geometric mean, on which an outlier has little effect. Outliers are only ever slow, so a much
  // faster step replaces the estimate.
  const double measured = current.seconds / GetCost(num_tokens);
  const double estimate = seconds_per_cost_.value_or(measured);
  if (measured < estimate / 2) num_measurements_ = 0;
  num_measurements_ = std::min(num_measurements_ + 1, kLatencyWindowSteps);
  seconds_per_cost_ = estimate * std::pow(measured / estimate, 1.0 / num_measurements_);
}

// A Kalman update, which divides the error among the tokens that only `larger` has.
void StepCostModel::FitMarginalCosts(const Measurement& smaller, const Measurement& larger) {
  const double cost = GetCost(larger.num_tokens);
  const double log_error =
      std::log(larger.seconds / smaller.seconds * GetCost(smaller.num_tokens) / cost);
  const double correction =
      cost * std::clamp(log_error, -kMaxLogRatioError, kMaxLogRatioError) /
      (larger.num_tokens - smaller.num_tokens + kNoiseVarianceRatio * cost * cost);
  const int end_index = std::min<int>(larger.num_tokens, std::ssize(marginal_costs_));
  for (int i = std::min(smaller.num_tokens, end_index - 1); i < end_index; ++i) {
    marginal_costs_[i] = std::max(0.0, marginal_costs_[i] + correction);
  }
}

}  // namespace caravan
