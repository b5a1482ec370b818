#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "model/checkpoint/quantization/module_pattern.h"

namespace caravan {

class JsonNode;

// The adapter_config.json of a PEFT LoRA adapter. A module has its name in transformers, such as
// "model.layers.0.mlp.up_proj".
class AdapterConfig {
 public:
  struct ModuleSettings {
    int rank;
    float scale;
  };

  // Rejects by name each key that changes the output and is not applied.
  static absl::StatusOr<AdapterConfig> Parse(absl::string_view json_text);

  // Returns nullopt unless peft would adapt the module.
  absl::StatusOr<std::optional<ModuleSettings>> FindModuleSettings(const std::string& name) const;

 private:
  // One regular expression for whole names, or a list of their last components.
  struct ModuleSelector {
    static absl::StatusOr<ModuleSelector> Parse(const JsonNode& node);
    absl::StatusOr<bool> MatchName(const std::string& name) const;

    std::optional<ModulePattern> pattern;
    std::vector<std::string> suffixes;
  };

  // A default, and the overrides of which the first match applies.
  struct PatternValues {
    absl::StatusOr<double> FindValue(const std::string& name) const;

    double default_value = 0;
    std::vector<std::pair<ModulePattern, double>> overrides;
  };

  absl::Status ReadTargets(const JsonNode& root);
  absl::Status ReadLayers(const JsonNode& root);
  absl::Status ReadRanksAndAlphas(const JsonNode& root, absl::string_view json_text);
  absl::StatusOr<bool> IsTargeted(const std::string& name) const;

  ModuleSelector targets_;
  ModuleSelector exclusions_;
  // Matches the modules of layers_to_transform. Unset for all layers.
  std::optional<ModulePattern> layer_pattern_;
  PatternValues ranks_;
  PatternValues alphas_;
  bool uses_rslora_ = false;
};

}  // namespace caravan
