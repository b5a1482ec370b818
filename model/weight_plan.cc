#include "model/weight_plan.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "model/checkpoint/quantization/quantized_module.h"
#include "model/partition.h"

namespace caravan {
namespace {

int64_t CountConvertedBytes(const ModelConfig& config, const WeightPlan& plan) {
  const int64_t num_layer_parameters = config.CountDecoderParameters();
  const int64_t num_vocab_parameters = config.CountMatrixParameters() - num_layer_parameters;
  return num_layer_parameters * GetDTypeBits(plan.dtype) / 8 +
         num_vocab_parameters * GetDTypeSize(plan.GetVocabDType());
}

// The projections of one matrix are dequantized unless they all have the same type.
int64_t CountKeptBytes(const ModelConfig& config, std::map<std::string, DType> module_dtypes) {
  const auto unify_dtypes = [&](std::span<const ShardedModule> modules) {
    const auto get_dtype = [&](const ShardedModule& module) {
      return module_dtypes.at(module.name);
    };
    if (std::ranges::count(modules, get_dtype(modules.front()), get_dtype) == std::ssize(modules)) {
      return;
    }
    for (const ShardedModule& module : modules) module_dtypes[module.name] = DType::kBf16;
  };
  const ModelPartition partition(config, Shard{});
  for (int layer_index = 0; layer_index < config.num_layers; ++layer_index) {
    const LayerProjections projections(config, partition, layer_index);
    unify_dtypes(projections.qkv);
    unify_dtypes(projections.gate_up);
  }
  int64_t num_bytes = 0;
  for (const MatrixModule& module : config.ListMatrixModules()) {
    const DType dtype = module_dtypes.at(module.name);
    if (module.name == "lm_head" && config.has_tied_embeddings && dtype == DType::kBf16) continue;
    num_bytes += module.num_parameters * GetDTypeBits(dtype) / 8;
  }
  return num_bytes;
}

}  // namespace

absl::StatusOr<WeightPlan> PlanWeights(const ModelConfig& config, const Checkpoint& checkpoint,
                                       std::optional<DType> requested_dtype) {
  std::map<DType, int64_t> quantized_parameter_counts;
  std::map<std::string, DType> module_dtypes;
  for (const MatrixModule& module : config.ListMatrixModules()) {
    ASSIGN_OR_RETURN(const auto scheme,
                     FindModuleScheme(checkpoint, config.quantization, module.name));
    if (scheme) quantized_parameter_counts[scheme->dtype] += module.num_parameters;
    const bool is_kept = scheme && (!module.is_embedding || IsSupportedEmbeddingScheme(*scheme));
    module_dtypes[module.name] = is_kept ? scheme->dtype : DType::kBf16;
  }

  WeightPlan plan = {.dtype = requested_dtype.value_or(DType::kBf16)};
  plan.num_bytes = CountConvertedBytes(config, plan);
  plan.description = absl::StrCat(GetDTypeName(plan.dtype), " weights");
  if (quantized_parameter_counts.empty()) {
    if (plan.dtype != DType::kBf16) plan.description += " (quantized at load time)";
    return plan;
  }
  const std::string& method = config.quantization.method;
  if (requested_dtype == DType::kBf16) {
    absl::StrAppend(&plan.description, " (dequantized from ", method, ")");
    return plan;
  }

  const std::string stored_names = absl::StrJoin(
      quantized_parameter_counts, " and ",
      [](std::string* text, const auto& entry) { text->append(GetDTypeName(entry.first)); });
  if (requested_dtype && GetDTypeName(*requested_dtype) != stored_names) {
    return InvalidArgument(
        "`weight_dtype` is %s, but the checkpoint is already quantized to %s (%s); choose auto to "
        "keep its weights, or bf16 to dequantize them",
        GetDTypeName(*requested_dtype), stored_names, method);
  }
  const auto most_common = std::ranges::max_element(quantized_parameter_counts, {},
                                                    [](const auto& entry) { return entry.second; });
  return WeightPlan{.dtype = most_common->first,
                    .keeps_quantized_modules = true,
                    .num_bytes = CountKeptBytes(config, std::move(module_dtypes)),
                    .description = absl::StrCat(stored_names, " weights (", method, ")")};
}

}  // namespace caravan
