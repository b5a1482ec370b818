#pragma once

#include <optional>
#include <vector>

#include "base/ids.h"
#include "scheduler/speculation/acceptance_model.h"
#include "scheduler/speculation/ngram_proposer.h"

namespace caravan {

// A token that a proposer predicted. It is scored against the sampled token even if it was too
// unlikely to be drafted, so a proposer that is not in use is still evaluated.
struct TokenPrediction {
  int position;
  TokenId token;
  AcceptanceFeature feature;
};

// The draft of one sequence in one step.
struct Draft {
  int first_position = 0;
  std::vector<TokenId> tokens;
  std::vector<bool> is_from_model;  // [tokens]
  std::vector<TokenPrediction> predictions;
  double acceptance_probability = 1;  // Of all `tokens`.
  // The position up to which the draft model has computed, if it has run in this step.
  std::optional<int> model_position;
};

// The speculative decoding state of a running sequence.
struct DraftState {
  NgramProposer ngram_proposer;
  AcceptanceBiases acceptance_biases = {};
  Draft draft;  // Empty after its last token is accepted or any is rejected.
};

}  // namespace caravan
