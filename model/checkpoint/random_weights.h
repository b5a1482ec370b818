#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/random_model.h"

namespace caravan {

// Writes model.safetensors, or the shards and their index. Memory use is bounded by one chunk,
// regardless of the model size.
absl::Status WriteRandomWeights(const ModelConfig& config, const RandomModelOptions& options,
                                const std::filesystem::path& output_directory);

}  // namespace caravan
