#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/json.h"
#include "model/checkpoint/quantization/method_parsers.h"
#include "model/checkpoint/quantization/module_pattern.h"

namespace caravan {
namespace {

// kv_cache_scheme and transform_config are absent, so they must be unset.
constexpr char kCompressedTensorsKeys[] =
    "config_groups format global_compression_ratio ignore quant_method quantization_status "
    "sparsity_config version";

// The tensors show what actorder and the dtypes describe. The observer is for calibration.
constexpr char kQuantizationArgumentKeys[] =
    "block_structure dynamic group_size num_bits strategy symmetric type "
    "actorder observer observer_kwargs scale_dtype zp_dtype";

// Maps targets to values. A target is a module's name, "re:" and a pattern, or a class name, in
// descending order of precedence.
template <typename Value>
class TargetMap {
 public:
  absl::Status AddTargets(const JsonNode& list, const Value& value) {
    ASSIGN_OR_RETURN(const std::vector<JsonNode> elements, list.GetArrayElements());
    for (const JsonNode& element : elements) {
      ASSIGN_OR_RETURN(absl::string_view target, element.GetString());
      if (absl::ConsumePrefix(&target, "re:")) {
        ASSIGN_OR_RETURN(const ModulePattern pattern, ModulePattern::Compile(target));
        patterns_.insert_or_assign(std::string(target), std::pair(pattern, value));
      } else {
        names_[std::string(target)] = value;
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Value>> FindValue(const MatrixModule& module) const {
    if (names_.contains(module.name)) return std::optional(names_.at(module.name));
    for (const auto& [text, entry] : patterns_) {
      ASSIGN_OR_RETURN(const bool is_match, entry.first.MatchName(module.name));
      if (is_match) return std::optional(entry.second);
    }
    const auto entry = names_.find(module.is_embedding ? "Embedding" : "Linear");
    return entry == names_.end() ? std::nullopt : std::optional(entry->second);
  }

 private:
  std::map<std::string, Value> names_;
  // compressed-tensors tries the patterns in sorted order too.
  std::map<std::string, std::pair<ModulePattern, Value>> patterns_;
};

absl::StatusOr<WeightPacking> ReadCompressionFormat(const JsonNode& format) {
  if (format.json() == "pack-quantized") return WeightPacking::kPackQuantized;
  for (const char* name : {"float-quantized", "int-quantized", "naive-quantized"}) {
    if (format.json() == name) return WeightPacking::kUnpacked;
  }
  return format.MakeExpectedError(
      "pack-quantized, int-quantized, float-quantized or naive-quantized");
}

absl::Status ReadWeightType(const JsonNode& weights, QuantizationScheme& scheme) {
  ASSIGN_OR_RETURN(scheme.is_symmetric, weights["symmetric"].GetBool(true));
  if (weights["type"].json() != "float") {
    RETURN_IF_ERROR(weights["type"].CheckNullOrEquals("int"));
    ASSIGN_OR_RETURN(scheme.dtype, ReadIntegerDType(weights["num_bits"]));
    return absl::OkStatus();
  }
  scheme.dtype = DType::kFp8;
  RETURN_IF_ERROR(weights["num_bits"].CheckNullOrEquals(8));
  if (scheme.packing != WeightPacking::kUnpacked) {
    return weights["type"].MakeExpectedError(R"("int" in the pack-quantized format)");
  }
  return weights["symmetric"].CheckNullOrEquals(true);
}

absl::Status ReadWeightStrategy(const JsonNode& weights, QuantizationScheme& scheme) {
  const JsonNode group_size = weights["group_size"];
  ASSIGN_OR_RETURN(const absl::string_view strategy,
                   weights["strategy"].GetString(group_size.is_null() ? "tensor" : "group"));
  if (strategy == "block") return ReadBlockSize(weights["block_structure"], scheme);
  if (strategy == "group") {
    ASSIGN_OR_RETURN(scheme.group_size, ReadGroupSize(group_size));
    return absl::OkStatus();
  }
  if (strategy == "tensor" || strategy == "channel") return group_size.CheckNullOrEquals(-1);
  return weights["strategy"].MakeExpectedError("tensor, channel, group or block");
}

absl::StatusOr<QuantizationScheme> ReadConfigGroup(const JsonNode& group,
                                                   const JsonNode& default_format) {
  RETURN_IF_ERROR(CheckUnknownKeysAreUnset(group, "format input_activations targets weights"));
  QuantizationScheme scheme;
  ASSIGN_OR_RETURN(
      scheme.packing,
      ReadCompressionFormat(group["format"].is_null() ? default_format : group["format"]));
  const JsonNode weights = group["weights"];
  RETURN_IF_ERROR(CheckUnknownKeysAreUnset(weights, kQuantizationArgumentKeys));
  RETURN_IF_ERROR(weights["dynamic"].CheckNullOrEquals(false));
  RETURN_IF_ERROR(ReadWeightType(weights, scheme));
  RETURN_IF_ERROR(ReadWeightStrategy(weights, scheme));

  // A device computes its own activation scales, so only the number of bits matters.
  if (const JsonNode activations = group["input_activations"]; !activations.is_null()) {
    RETURN_IF_ERROR(CheckUnknownKeysAreUnset(activations, kQuantizationArgumentKeys));
    RETURN_IF_ERROR(activations["num_bits"].CheckNullOrEquals(8));
    scheme.quantizes_activations = true;
  }
  return scheme;
}

}  // namespace

absl::StatusOr<SchemeMap> ParseCompressedTensorsSchemes(const JsonNode& root,
                                                        std::span<const MatrixModule> modules) {
  RETURN_IF_ERROR(CheckUnknownKeysAreUnset(root, kCompressedTensorsKeys));
  // The dense format stores a pruned weight as a zero.
  RETURN_IF_ERROR(root["sparsity_config"]["format"].CheckNullOrEquals("dense"));
  const JsonNode groups = root["config_groups"];
  RETURN_IF_ERROR(groups.CheckIsObject());
  TargetMap<QuantizationScheme> targets;
  for (const auto& item : groups.json().items()) {
    const JsonNode group = groups[item.key()];
    ASSIGN_OR_RETURN(const QuantizationScheme scheme, ReadConfigGroup(group, root["format"]));
    RETURN_IF_ERROR(targets.AddTargets(group["targets"], scheme));
  }
  TargetMap<bool> ignored_targets;
  if (!root["ignore"].is_null()) RETURN_IF_ERROR(ignored_targets.AddTargets(root["ignore"], true));

  SchemeMap schemes;
  for (const MatrixModule& module : modules) {
    ASSIGN_OR_RETURN(const auto is_ignored, ignored_targets.FindValue(module));
    ASSIGN_OR_RETURN(const auto scheme, targets.FindValue(module));
    if (scheme && !is_ignored.value_or(false)) schemes[module.name] = *scheme;
  }
  return schemes;
}

}  // namespace caravan
