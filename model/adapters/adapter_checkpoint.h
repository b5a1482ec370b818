#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/adapters.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/safetensors.h"

namespace caravan {

class AdapterConfig;

// A PEFT LoRA adapter in host memory, validated against its base model. Immutable.
class AdapterCheckpoint {
 public:
  // Reads the files instead of mapping them, so a trainer that overwrites them cannot crash the
  // process. `model_directory` has the base model's weights.
  static absl::StatusOr<AdapterCheckpoint> Read(const std::filesystem::path& directory,
                                                const ModelConfig& model,
                                                const std::filesystem::path& model_directory);

  // Takes the contents of the two files.
  static absl::StatusOr<AdapterCheckpoint> Parse(absl::string_view config_json,
                                                 std::string safetensors, const ModelConfig& model,
                                                 const std::filesystem::path& model_directory);

  // Returns the update of a whole module, such as "lm_head", or null if it has none.
  const LowRankUpdate* FindUpdate(const std::string& module_name) const;

  // See AdapterIdentity::digest.
  const std::string& digest() const { return digest_; }
  int max_rank() const { return max_rank_; }

 private:
  AdapterCheckpoint() = default;

  // Removes each tensor that it uses from `tensors`.
  absl::Status ReadUpdates(const AdapterConfig& config, const ModelConfig& model,
                           SafetensorsFile::TensorMap& tensors);

  std::unique_ptr<const std::string> contents_;  // The updates point into it.
  std::map<std::string, LowRankUpdate> updates_;
  std::string digest_;
  int max_rank_ = 0;
};

}  // namespace caravan
