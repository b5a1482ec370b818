#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "model/checkpoint/checkpoint.h"
#include "model/decoder.h"
#include "model/tokenizer/tokenizer.h"
#include "model/weight_plan.h"
#include "server/engine/engine_options.h"

namespace caravan {

// A draft model that is compatible with the target, and whose weights are not yet loaded.
struct DraftCheckpoint {
  // Finds or downloads options.draft_model, and checks its tokenizer against the target's.
  static absl::StatusOr<DraftCheckpoint> Open(const EngineOptions& options,
                                              const Tokenizer& target_tokenizer, bool is_gpu);

  // The draft model has the target's batch limits and KV blocks.
  ModelOptions MakeModelOptions(const ModelOptions& target_options) const;

  ModelConfig config;
  std::unique_ptr<Checkpoint> checkpoint;
  WeightPlan weight_plan;
};

}  // namespace caravan
