// The configs of GPTQ and AWQ, which share their keys in transformers and GPTQModel.

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "model/checkpoint/quantization/method_parsers.h"
#include "model/checkpoint/quantization/module_pattern.h"

namespace caravan {
namespace {

constexpr char kGptqKeys[] =
    // These determine the format.
    "backend bits checkpoint_format dynamic format group_size method pack_dtype q_group_size "
    "quant_method sym version w_bit "
    // The tensors show what these describe.
    "block_name_to_quantize desc_act lm_head modules_in_block_to_quantize modules_to_not_convert "
    "quant_block_list scale_dtype to_quant_block_names zero_point "
    // These record how the weights were calibrated, by GPTQ or by AutoRound.
    "act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment "
    "damp_percent data_type dataset enable_minmax_tuning enable_norm_bias_tuning "
    "enable_quanted_input gradient_accumulate_steps gsq gsq_training iters low_gpu_mem_usage lr "
    "meta minmax_lr model_file_base_name model_name_or_path model_seqlen "
    "module_name_preceding_first_block mse nsamples pad_token_id provider seqlen static_groups "
    "tokenizer train_bs true_sequential "
    // These select another runtime's kernels.
    "auto_dtype_cast disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length "
    "modules_to_fuse use_cuda_fp16 use_exllama";

// A rule of `dynamic`. A module that it excludes has no scheme.
struct DynamicRule {
  ModulePattern pattern;
  std::optional<QuantizationScheme> scheme;
};

// Returns the first of the synonyms `keys` that is set, or else the first.
JsonNode FindSynonym(const JsonNode& node, std::initializer_list<const char*> keys) {
  const auto* key = std::ranges::find_if(keys, [&](auto name) { return !node[name].is_null(); });
  return node[key == keys.end() ? *keys.begin() : *key];
}

// GPTQModel up to 7.7 subtracts 1 from the packed zero points with one subtraction per word, so a
// zero point of 0 borrows from the next one.
bool SubtractsFromWholeWords(const JsonNode& root) {
  // The value is a "name:version" string, or a list of them.
  for (const Json& quantizer : root["meta"]["quantizer"].json()) {
    if (!quantizer.is_string()) continue;
    absl::string_view version = quantizer.get_ref<const std::string&>();
    if (!absl::ConsumePrefix(&version, "gptqmodel:")) continue;
    const std::pair<absl::string_view, absl::string_view> fields = absl::StrSplit(version, '.');
    int major = 0;
    int minor = 0;
    return absl::SimpleAtoi(fields.first, &major) && absl::SimpleAtoi(fields.second, &minor) &&
           std::pair(major, minor) <= std::pair(7, 7);
  }
  return false;
}

absl::Status ReadGptqFormat(const JsonNode& root, QuantizationScheme& scheme) {
  const bool is_awq = scheme.packing == WeightPacking::kAwq;
  const JsonNode node = is_awq ? FindSynonym(root, {"version", "checkpoint_format", "format"})
                               : FindSynonym(root, {"checkpoint_format", "format"});
  ASSIGN_OR_RETURN(const absl::string_view name, node.GetString(is_awq ? "gemm" : "gptq"));
  const std::string format = absl::AsciiStrToLower(name);
  if (is_awq ? format != "gemm" : format != "gptq" && format != "gptq_v2") {
    return node.MakeExpectedError(is_awq ? R"("gemm")" : R"("gptq" or "gptq_v2")");
  }
  scheme.zero_point_offset = format == "gptq" ? 1 : 0;
  scheme.carries_zero_point_offset = format == "gptq" && SubtractsFromWholeWords(root);
  // Any other backend names a kernel, but this one has its own packing.
  if (root["backend"].json() == "llm-awq") return root["backend"].MakeUnsupportedError();
  return root["method"].CheckNullOrEquals(is_awq ? "awq" : "gptq");
}

// Reads the keys that a rule may override. They are optional if `is_rule`.
absl::Status ReadGptqScheme(const JsonNode& node, bool is_rule, QuantizationScheme& scheme) {
  RETURN_IF_ERROR(CheckUnknownKeysAreUnset(node, kGptqKeys));
  RETURN_IF_ERROR(node["pack_dtype"].CheckNullOrEquals("int32"));
  if (const JsonNode bits = FindSynonym(node, {"bits", "w_bit"}); !is_rule || !bits.is_null()) {
    if (scheme.packing == WeightPacking::kAwq) RETURN_IF_ERROR(bits.CheckNullOrEquals(4));
    ASSIGN_OR_RETURN(scheme.dtype, ReadIntegerDType(bits));
  }
  const JsonNode group_size = FindSynonym(node, {"group_size", "q_group_size"});
  if (!is_rule || !group_size.is_null()) {
    ASSIGN_OR_RETURN(scheme.group_size, ReadGroupSize(group_size));
  }
  ASSIGN_OR_RETURN(scheme.is_symmetric, node["sym"].GetBool(scheme.is_symmetric));
  return absl::OkStatus();
}

absl::StatusOr<DynamicRule> ReadDynamicRule(const JsonNode& node, absl::string_view key,
                                            QuantizationScheme scheme) {
  const bool is_exclusion = absl::ConsumePrefix(&key, "-:");
  if (!is_exclusion) absl::ConsumePrefix(&key, "+:");
  ASSIGN_OR_RETURN(ModulePattern pattern, ModulePattern::Compile(key));
  if (is_exclusion) return DynamicRule{std::move(pattern), std::nullopt};
  RETURN_IF_ERROR(ReadGptqScheme(node, /*is_rule=*/true, scheme));
  return DynamicRule{std::move(pattern), scheme};
}

// The first matching rule applies.
absl::StatusOr<std::optional<QuantizationScheme>> ApplyDynamicRules(
    std::span<const DynamicRule> rules, const std::string& module_name,
    const QuantizationScheme& default_scheme) {
  for (const DynamicRule& rule : rules) {
    ASSIGN_OR_RETURN(const bool is_match, rule.pattern.MatchName(module_name));
    if (is_match) return rule.scheme;
  }
  return default_scheme;
}

}  // namespace

absl::StatusOr<SchemeMap> ParseGptqSchemes(const JsonNode& root,
                                           std::span<const std::string> dynamic_patterns,
                                           WeightPacking packing,
                                           std::span<const MatrixModule> modules) {
  QuantizationScheme default_scheme = {.packing = packing, .is_symmetric = false};
  RETURN_IF_ERROR(ReadGptqFormat(root, default_scheme));
  RETURN_IF_ERROR(ReadGptqScheme(root, /*is_rule=*/false, default_scheme));
  if (!root["dynamic"].is_null()) RETURN_IF_ERROR(root["dynamic"].CheckIsObject());
  std::vector<DynamicRule> rules;
  for (const std::string& key : dynamic_patterns) {
    ASSIGN_OR_RETURN(DynamicRule rule, ReadDynamicRule(root["dynamic"][key], key, default_scheme));
    rules.push_back(std::move(rule));
  }

  SchemeMap schemes;
  for (const MatrixModule& module : modules) {
    if (module.is_embedding) continue;
    ASSIGN_OR_RETURN(const auto scheme, ApplyDynamicRules(rules, module.name, default_scheme));
    if (scheme) schemes[module.name] = *scheme;
  }
  return schemes;
}

}  // namespace caravan
