#include "model/adapters/adapter_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/json_node.h"
#include "base/ordered_json.h"
#include "base/status.h"
#include "base/text.h"
#include "kernels/adapters.h"

namespace caravan {
namespace {

constexpr int kMaxPatternCount = 4096;
constexpr double kMaxAlphaMagnitude = 1e9;

// peft's "all-linear" excludes the LM head.
constexpr char kAllLinearPattern[] = R"(model\.layers\..*)";

constexpr auto kAppliedKeys = std::to_array<absl::string_view>(
    {"alpha_pattern", "bias", "exclude_modules", "init_lora_weights", "layers_pattern",
     "layers_to_transform", "lora_alpha", "peft_type", "r", "rank_pattern", "target_modules",
     "task_type", "use_rslora"});

// These describe the training or the initialization, or matter only with a rejected key. peft
// resets fan_in_fan_out for a linear layer.
constexpr auto kKeysWithoutEffect = std::to_array<absl::string_view>(
    {"astra_config", "auto_mapping", "base_model_name_or_path", "corda_config",
     "ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config",
     "lora_dropout", "lora_ga_config", "megatron_core", "peft_version", "qalora_group_size",
     "revision", "runtime_config"});

// The other values of init_lora_weights also change the base weights when peft loads the adapter.
constexpr auto kPlainInitializations =
    std::to_array<absl::string_view>({"eva", "gaussian", "mica", "nora", "orthogonal"});

// Every option of peft that extends LoRA is null, false or empty by default.
absl::Status CheckOtherKeysDisabled(const JsonNode& root) {
  for (const auto& [key, value] : root.json().items()) {
    if (std::ranges::contains(kAppliedKeys, key) ||
        std::ranges::contains(kKeysWithoutEffect, key) || value.empty() || value == false) {
      continue;
    }
    return InvalidArgument(
        "%s: %s is not supported; merge the adapter into its base model with PEFT's "
        "merge_and_unload(), and serve the result",
        EscapeControlCharacters(key), JsonNode(value).FormatValue());
  }
  return absl::OkStatus();
}

absl::Status CheckInitialization(const JsonNode& node) {
  if (node.is_null() || node.json().is_boolean()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const absl::string_view name, node.GetString());
  if (std::ranges::contains(kPlainInitializations, absl::AsciiStrToLower(name))) {
    return absl::OkStatus();
  }
  return node.MakeError(
      "%s is not supported, because it changes the base weights; convert the adapter with "
      "save_pretrained(path_initial_model_for_weight_conversion=...)",
      node.FormatValue());
}

// Accepts null, one value or a list.
absl::StatusOr<std::vector<JsonNode>> ListValues(const JsonNode& node) {
  if (node.is_null()) return std::vector<JsonNode>();
  if (!node.json().is_array()) return std::vector{node};
  if (node.json().size() > kMaxPatternCount) {
    return node.MakeError("there are more than %d entries", kMaxPatternCount);
  }
  return node.GetArrayElements();
}

absl::StatusOr<std::vector<std::string>> ListStrings(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> values, ListValues(node));
  std::vector<std::string> strings;
  for (const JsonNode& value : values) {
    ASSIGN_OR_RETURN(const absl::string_view text, value.GetString());
    strings.emplace_back(text);
  }
  return strings;
}

absl::StatusOr<ModulePattern> CompileConfigPattern(const JsonNode& node,
                                                   const std::string& pattern) {
  absl::StatusOr<ModulePattern> result = ModulePattern::Compile(pattern);
  if (!result.ok()) return node.MakeError("%s", result.status().message());
  return result;
}

absl::StatusOr<double> ReadRank(const JsonNode& node) {
  ASSIGN_OR_RETURN(const int rank, node.GetInt(1, kMaxAdapterRank));
  return rank;
}

absl::StatusOr<double> ReadAlpha(const JsonNode& node) {
  if (node.json().is_number() && std::abs(node.json().get<double>()) <= kMaxAlphaMagnitude) {
    return node.json().get<double>();
  }
  return node.MakeExpectedError(
      absl::StrFormat("a number from %g to %g", -kMaxAlphaMagnitude, kMaxAlphaMagnitude));
}

}  // namespace

absl::StatusOr<AdapterConfig> AdapterConfig::Parse(absl::string_view json_text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(json_text));
  const JsonNode root(json);
  RETURN_IF_ERROR(root.CheckIsObject());
  if (root["peft_type"].json() != "LORA") return root["peft_type"].MakeExpectedError(R"("LORA")");
  RETURN_IF_ERROR(root["task_type"].CheckNullOrEquals("CAUSAL_LM"));
  RETURN_IF_ERROR(root["bias"].CheckNullOrEquals("none"));
  RETURN_IF_ERROR(CheckInitialization(root["init_lora_weights"]));
  RETURN_IF_ERROR(CheckOtherKeysDisabled(root));

  AdapterConfig config;
  RETURN_IF_ERROR(config.ReadTargets(root));
  RETURN_IF_ERROR(config.ReadLayers(root));
  RETURN_IF_ERROR(config.ReadRanksAndAlphas(root, json_text));
  ASSIGN_OR_RETURN(config.uses_rslora_, root["use_rslora"].GetBool(false));
  return config;
}

absl::Status AdapterConfig::ReadTargets(const JsonNode& root) {
  const JsonNode targets = root["target_modules"];
  if (targets.is_null()) return targets.MakeExpectedError("a list or a regular expression");
  if (targets.json() == "all-linear") {
    ASSIGN_OR_RETURN(targets_.pattern, ModulePattern::Compile(kAllLinearPattern));
  } else {
    ASSIGN_OR_RETURN(targets_, ModuleSelector::Parse(targets));
  }
  ASSIGN_OR_RETURN(exclusions_, ModuleSelector::Parse(root["exclude_modules"]));
  return absl::OkStatus();
}

absl::Status AdapterConfig::ReadLayers(const JsonNode& root) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> layers, ListValues(root["layers_to_transform"]));
  if (layers.empty()) return absl::OkStatus();
  if (targets_.pattern) {
    return InvalidArgument("layers_to_transform needs a list in target_modules, not a string");
  }
  std::vector<int> indices;
  for (const JsonNode& layer : layers) {
    ASSIGN_OR_RETURN(indices.emplace_back(), layer.GetInt(0, 1 << 20));
  }
  const JsonNode names_node = root["layers_pattern"];
  ASSIGN_OR_RETURN(std::vector<std::string> list_names, ListStrings(names_node));
  std::erase(list_names, "");
  if (list_names.empty()) list_names = {"layers"};
  ASSIGN_OR_RETURN(layer_pattern_,
                   CompileConfigPattern(names_node, absl::StrFormat(R"((?:.*\.)?(?:%s)\.(?:%s)\.)",
                                                                    absl::StrJoin(list_names, "|"),
                                                                    absl::StrJoin(indices, "|"))));
  return absl::OkStatus();
}

absl::Status AdapterConfig::ReadRanksAndAlphas(const JsonNode& root, absl::string_view json_text) {
  constexpr double kPeftDefault = 8;  // Of both r and lora_alpha.
  // The first matching key applies, and a Json sorts its keys.
  ASSIGN_OR_RETURN(const OrderedJson ordered_root, ParseOrderedJson(json_text));
  const auto read_values = [&](const char* default_key, const char* patterns_key, auto read_value,
                               PatternValues& values) -> absl::Status {
    values.default_value = kPeftDefault;
    if (!root[default_key].is_null()) {
      ASSIGN_OR_RETURN(values.default_value, read_value(root[default_key]));
    }
    const JsonNode patterns = root[patterns_key];
    if (patterns.is_null()) return absl::OkStatus();
    RETURN_IF_ERROR(patterns.CheckIsObject());
    if (patterns.json().size() > kMaxPatternCount) {
      return patterns.MakeError("there are more than %d entries", kMaxPatternCount);
    }
    for (const auto& item : ordered_root.at(patterns_key).items()) {
      ASSIGN_OR_RETURN(const double value, read_value(patterns[item.key()]));
      ASSIGN_OR_RETURN(
          ModulePattern pattern,
          CompileConfigPattern(patterns, absl::StrCat(R"((.*\.)?()", item.key(), ")$")));
      values.overrides.emplace_back(std::move(pattern), value);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(read_values("r", "rank_pattern", ReadRank, ranks_));
  return read_values("lora_alpha", "alpha_pattern", ReadAlpha, alphas_);
}

absl::StatusOr<AdapterConfig::ModuleSelector> AdapterConfig::ModuleSelector::Parse(
    const JsonNode& node) {
  ModuleSelector selector;
  if (node.json().is_string()) {
    ASSIGN_OR_RETURN(
        selector.pattern,
        CompileConfigPattern(node, absl::StrCat("(?:", node.json().get<std::string>(), ")$")));
  } else {
    ASSIGN_OR_RETURN(selector.suffixes, ListStrings(node));
  }
  return selector;
}

absl::StatusOr<bool> AdapterConfig::ModuleSelector::MatchName(const std::string& name) const {
  if (pattern) return pattern->MatchName(name);
  return std::ranges::any_of(suffixes, [&](const std::string& suffix) {
    return name == suffix || name.ends_with("." + suffix);
  });
}

absl::StatusOr<double> AdapterConfig::PatternValues::FindValue(const std::string& name) const {
  for (const auto& [pattern, value] : overrides) {
    ASSIGN_OR_RETURN(const bool is_match, pattern.MatchName(name));
    if (is_match) return value;
  }
  return default_value;
}

absl::StatusOr<bool> AdapterConfig::IsTargeted(const std::string& name) const {
  ASSIGN_OR_RETURN(const bool is_excluded, exclusions_.MatchName(name));
  ASSIGN_OR_RETURN(const bool is_selected, targets_.MatchName(name));
  if (is_excluded || !is_selected) return false;
  // In peft, a module that is listed by its full name bypasses layers_to_transform.
  if (!layer_pattern_ || std::ranges::contains(targets_.suffixes, name)) return true;
  return layer_pattern_->MatchName(name);
}

absl::StatusOr<std::optional<AdapterConfig::ModuleSettings>> AdapterConfig::FindModuleSettings(
    const std::string& name) const {
  ASSIGN_OR_RETURN(const bool is_targeted, IsTargeted(name));
  if (!is_targeted) return std::nullopt;
  ASSIGN_OR_RETURN(const double rank, ranks_.FindValue(name));
  ASSIGN_OR_RETURN(const double alpha, alphas_.FindValue(name));
  return ModuleSettings{static_cast<int>(rank),
                        static_cast<float>(alpha / (uses_rslora_ ? std::sqrt(rank) : rank))};
}

}  // namespace caravan
