#pragma once

#include <array>

namespace caravan {

// What is known about a candidate draft token.
enum class Predictor {
  kNgramMatch,       // The length of the n-gram match.
  kModelPrior,       // Only that the draft model would propose it.
  kModelConfidence,  // The probability that the draft model gave it.
};
inline constexpr int kNumPredictors = 3;

struct AcceptanceFeature {
  static AcceptanceFeature FromMatchLength(int match_length);
  static AcceptanceFeature FromLogprob(float logprob);

  Predictor predictor = Predictor::kModelPrior;
  float value = 0;
};

// One sequence's recent deviation from the other sequences, in logits. Indexed by Predictor.
using AcceptanceBiases = std::array<float, kNumPredictors>;

// Estimates the probability that a draft token is accepted, given that the draft tokens before it
// are. It is an online logistic regression, whose weights learn slowly from all sequences and whose
// biases learn quickly from one.
class AcceptanceModel {
 public:
  float PredictAcceptance(AcceptanceFeature feature, const AcceptanceBiases& biases) const;
  void RecordOutcome(AcceptanceFeature feature, bool is_accepted, AcceptanceBiases& biases);

  // Call once per step. The biases decay to 0, so a sequence whose drafts have stopped retries.
  static void DecayBiases(AcceptanceBiases& biases);

 private:
  struct Weights {
    float intercept;
    float slope;
  };

  std::array<Weights, kNumPredictors> weights_ = {{{0.15F, 1}, {1.1F, 0}, {0.7F, 0.9F}}};
};

}  // namespace caravan
