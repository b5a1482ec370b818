#include "model/checkpoint/quantization/config_parser.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/ordered_json.h"
#include "kernels/quantization/quantized_matrix.h"
#include "model/checkpoint/quantization/method_parsers.h"

namespace caravan {
namespace {

constexpr int kMaxGroupSize = 1 << 18;

// The lists of modules repeat what the tensors show, and the other keys select a runtime.
constexpr char kFp8Keys[] =
    "activation_scheme fmt quant_method scale_fmt weight_block_size "
    "ignored_layers modules_to_convert modules_to_not_convert "
    "activation_scale_ub dequantize expert_dtype";

absl::StatusOr<SchemeMap> ParseFp8Schemes(const JsonNode& root,
                                          std::span<const MatrixModule> modules) {
  RETURN_IF_ERROR(CheckUnknownKeysAreUnset(root, kFp8Keys));
  RETURN_IF_ERROR(root["fmt"].CheckNullOrEquals("e4m3"));
  if (root["scale_fmt"].json() != "ue8m0") {
    RETURN_IF_ERROR(root["scale_fmt"].CheckNullOrEquals("float"));
  }
  const JsonNode activation_scheme = root["activation_scheme"];
  ASSIGN_OR_RETURN(const absl::string_view name, activation_scheme.GetString("dynamic"));
  if (name != "dynamic" && name != "static") {
    return activation_scheme.MakeExpectedError(R"("dynamic" or "static")");
  }
  QuantizationScheme scheme = {.quantizes_activations = true};
  if (!root["weight_block_size"].is_null()) {
    RETURN_IF_ERROR(ReadBlockSize(root["weight_block_size"], scheme));
  }
  SchemeMap schemes;
  for (const MatrixModule& module : modules) schemes[module.name] = scheme;
  return schemes;
}

// `ordered_root` is `root` with its members in the order of the file.
absl::StatusOr<QuantizationConfig> ParseQuantizationObject(const JsonNode& root,
                                                           const OrderedJson& ordered_root,
                                                           absl::string_view default_method,
                                                           const ModelConfig& config) {
  RETURN_IF_ERROR(root.CheckIsObject());
  const JsonNode method_node = root["quant_method"];
  ASSIGN_OR_RETURN(const absl::string_view method, method_node.GetString(default_method));
  QuantizationConfig result = {.method = absl::AsciiStrToLower(method)};
  const std::vector<MatrixModule> modules = config.ListMatrixModules();
  if (result.method == "awq" || result.method == "gptq") {
    std::vector<std::string> patterns;
    if (root["dynamic"].json().is_object()) {
      for (const auto& item : ordered_root.at("dynamic").items()) patterns.push_back(item.key());
    }
    const auto packing = result.method == "awq" ? WeightPacking::kAwq : WeightPacking::kGptq;
    ASSIGN_OR_RETURN(result.schemes, ParseGptqSchemes(root, patterns, packing, modules));
  } else if (result.method == "compressed-tensors") {
    ASSIGN_OR_RETURN(result.schemes, ParseCompressedTensorsSchemes(root, modules));
  } else if (result.method == "fp8" || result.method == "fbgemm_fp8") {
    ASSIGN_OR_RETURN(result.schemes, ParseFp8Schemes(root, modules));
  } else {
    return method_node.MakeExpectedError("awq, compressed-tensors, fbgemm_fp8, fp8 or gptq");
  }
  return result;
}

}  // namespace

absl::Status CheckUnknownKeysAreUnset(const JsonNode& node, absl::string_view known_keys) {
  RETURN_IF_ERROR(node.CheckIsObject());
  const std::vector<absl::string_view> keys = absl::StrSplit(known_keys, ' ');
  for (const auto& [key, value] : node.json().items()) {
    if (value.empty() || value == false || std::ranges::contains(keys, absl::string_view(key))) {
      continue;
    }
    return node.MakeError("the option %s is not supported", JsonNode(Json(key)).FormatValue());
  }
  return absl::OkStatus();
}

absl::StatusOr<DType> ReadIntegerDType(const JsonNode& num_bits) {
  if (num_bits.json() == 4) return DType::kInt4;
  if (num_bits.json() == 8) return DType::kInt8;
  return num_bits.MakeExpectedError("4 or 8");
}

absl::StatusOr<int> ReadGroupSize(const JsonNode& node) {
  ASSIGN_OR_RETURN(const int group_size, node.GetInt(-1, kMaxGroupSize));
  if (group_size == -1) return 0;
  if (group_size > 0 && group_size % kSubgroupSize == 0) return group_size;
  return node.MakeExpectedError(absl::StrCat("-1 or a positive multiple of ", kSubgroupSize));
}

absl::Status ReadBlockSize(const JsonNode& node, QuantizationScheme& scheme) {
  const std::vector<JsonNode> sizes = node.GetArrayElements().value_or(std::vector<JsonNode>());
  if (sizes.size() != 2) return node.MakeExpectedError("an array of two integers");
  ASSIGN_OR_RETURN(scheme.block_rows, sizes[0].GetInt(1, kMaxGroupSize));
  ASSIGN_OR_RETURN(scheme.group_size, ReadGroupSize(sizes[1]));
  return absl::OkStatus();
}

absl::StatusOr<QuantizationConfig> ParseEmbeddedQuantizationConfig(absl::string_view config_json,
                                                                   const ModelConfig& config) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(config_json));
  const JsonNode root(json);
  if (!root["quantization"].is_null()) {
    return InvalidArgument("quantization is MLX's format, which is not supported");
  }
  // Early compressed-tensors versions write compression_config.
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (root[key].is_null()) continue;
    ASSIGN_OR_RETURN(const OrderedJson ordered_json, ParseOrderedJson(config_json));
    return ParseQuantizationObject(root[key], ordered_json.at(key), "", config);
  }
  return QuantizationConfig();
}

absl::StatusOr<QuantizationConfig> ParseQuantizationFile(absl::string_view file_json,
                                                         absl::string_view default_method,
                                                         const ModelConfig& config) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(file_json));
  ASSIGN_OR_RETURN(const OrderedJson ordered_json, ParseOrderedJson(file_json));
  return ParseQuantizationObject(JsonNode(json), ordered_json, default_method, config);
}

}  // namespace caravan
