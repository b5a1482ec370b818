#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"
#include "model/partition.h"
#include "model/weight_plan.h"

namespace caravan {

// One shard's weights, in its device's memory.
struct Weights {
  struct Layer {
    Vector attention_norm;
    Matrix qkv;
    std::optional<Vector> qkv_bias;
    std::optional<Vector> qk_norm;  // A query head's weights, then a key head's.
    Matrix attention_output;
    std::optional<Vector> attention_output_bias;
    Vector mlp_norm;
    Matrix gate_up;
    GatedBias gate_up_bias;
    Matrix down;
    std::optional<Vector> down_bias;
  };

  // `num_threads` quantize or decode the matrices.
  static absl::StatusOr<Weights> Load(const ModelConfig& config, const ModelPartition& partition,
                                      const Checkpoint& checkpoint, const WeightPlan& plan,
                                      int num_threads, Device& device);

  Matrix embeddings;
  std::vector<Layer> layers;
  Vector final_norm;  // Divided by ModelConfig::logit_divisor.
  Matrix lm_head;
};

}  // namespace caravan
