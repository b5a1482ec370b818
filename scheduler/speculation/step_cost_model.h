#pragma once

#include <optional>
#include <vector>

#include "absl/time/time.h"

namespace caravan {

// Estimates a model's step latency from the step's token count. A cost is a latency in units of a
// one-token step. The costs start from a roofline, and are learned from the ratios of consecutive
// latencies, so they do not drift with the context length or the machine's load.
class StepCostModel {
 public:
  // The roofline's ridge is at `memory_bound_tokens`. All tokens beyond `max_tokens` cost the same.
  StepCostModel(int memory_bound_tokens, int max_tokens);

  double GetCost(int num_tokens) const;
  // The cost that one more token adds to a step of `num_tokens`.
  double GetMarginalCost(int num_tokens) const {
    return GetCost(num_tokens + 1) - GetCost(num_tokens);
  }

  // The recent latency of a cost of 1. Unset before the first RecordStep.
  std::optional<double> seconds_per_cost() const { return seconds_per_cost_; }

  // A step is compared with the previous one only if both have `num_sequences`.
  void RecordStep(int num_tokens, int num_sequences, absl::Duration latency);

 private:
  struct Measurement {
    int num_tokens = 0;
    int num_sequences = 0;
    double seconds = 0;
  };

  void FitMarginalCosts(const Measurement& smaller, const Measurement& larger);

  // [max_tokens] Element i is the cost of token i + 1. The first is 1.
  std::vector<double> prior_marginal_costs_;
  std::vector<double> marginal_costs_;
  std::vector<double> costs_;  // The prefix sums of marginal_costs_.
  std::optional<double> seconds_per_cost_;
  int num_measurements_ = 0;
  Measurement previous_;
};

}  // namespace caravan
