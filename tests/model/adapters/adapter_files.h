#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "model/checkpoint/config.h"

namespace caravan {

// The two files of an adapter, which a test may edit.
struct AdapterFiles {
  struct Tensor {
    std::vector<int> shape;
    std::vector<float> values;
    std::string dtype_name = "F32";  // Must have four bytes.
  };

  // Has random weights for each linear layer whose name ends with one of `targets`, which must not
  // be fused.
  static AdapterFiles MakeRandom(const ModelConfig& model, const std::vector<std::string>& targets,
                                 int rank, uint64_t seed);

  std::string SerializeTensors() const;
  // Creates `directory` if necessary.
  absl::Status WriteToDirectory(const std::filesystem::path& directory) const;

  Json config;
  std::map<std::string, Tensor> tensors;
};

inline const std::vector<std::string> kAllLinearTargets = {
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"};

}  // namespace caravan
