#include "scheduler/speculation/acceptance_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace caravan {
namespace {

constexpr float kInterceptLearningRate = 0.08F;
constexpr float kSlopeLearningRate = 0.015F;
constexpr float kBiasLearningRate = 0.25F;
constexpr float kBiasDecayPerStep = 0.98F;
constexpr float kMaxConfidenceLogit = 4;

}  // namespace

// The feature is 0 for a match of 4 tokens, which is accepted about half the time.
AcceptanceFeature AcceptanceFeature::FromMatchLength(int match_length) {
  return {Predictor::kNgramMatch, std::log2(static_cast<float>(match_length)) - 2};
}

AcceptanceFeature AcceptanceFeature::FromLogprob(float logprob) {
  const float logit = -std::log(std::expm1(std::max(-logprob, 1e-6F)));
  return {Predictor::kModelConfidence,
          std::clamp(logit, -kMaxConfidenceLogit, kMaxConfidenceLogit)};
}

float AcceptanceModel::PredictAcceptance(AcceptanceFeature feature,
                                         const AcceptanceBiases& biases) const {
  const int index = std::to_underlying(feature.predictor);
  const auto [intercept, slope] = weights_[index];
  return 1 / (1 + std::exp(-(intercept + slope * feature.value + biases[index])));
}

void AcceptanceModel::RecordOutcome(AcceptanceFeature feature, bool is_accepted,
                                    AcceptanceBiases& biases) {
  const int index = std::to_underlying(feature.predictor);
  const float error = static_cast<float>(is_accepted) - PredictAcceptance(feature, biases);
  weights_[index].intercept += kInterceptLearningRate * error;
  weights_[index].slope += kSlopeLearningRate * error * feature.value;
  biases[index] += kBiasLearningRate * error;
}

void AcceptanceModel::DecayBiases(AcceptanceBiases& biases) {
  for (float& bias : biases) bias *= kBiasDecayPerStep;
}

}  // namespace caravan
