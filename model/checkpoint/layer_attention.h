#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "base/json_node.h"
#include "kernels/model_shape.h"
#include "model/checkpoint/architecture.h"

namespace caravan {

// Returns each layer's sliding window and whether it has RoPE. `config` is the root of a
// config.json.
absl::StatusOr<std::vector<LayerAttention>> ReadLayerAttention(const JsonNode& config,
                                                               const Architecture& architecture,
                                                               int num_layers);

}  // namespace caravan
