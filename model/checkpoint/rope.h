#pragma once

#include "absl/status/statusor.h"
#include "base/json_node.h"
#include "kernels/rope.h"
#include "model/checkpoint/architecture.h"

namespace caravan {

inline constexpr int kMaxPositions = 1 << 24;  // A float represents every position exactly.

struct ScaledRope {
  bool operator==(const ScaledRope&) const = default;

  RopeConfig rope;
  int context_length;  // max_position_embeddings, or the greater length that the scaling implies.
};

// `config` is the root of a config.json in the format of transformers 4 or 5.
absl::StatusOr<ScaledRope> ReadRope(const JsonNode& config, const Architecture& architecture,
                                    int head_size);

}  // namespace caravan
