#include "model/checkpoint/architecture.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr Architecture kArchitectures[] = {{.model_type = "llama",
                                            .class_prefix = "Llama",
                                            .reads_attention_bias = true,
                                            .reads_mlp_bias = true},
                                           {.model_type = "mistral",
                                            .class_prefix = "Mistral",
                                            .window_rule = WindowRule::kAllLayersByDefault,
                                            .default_num_kv_heads = 8,
                                            .default_max_positions = 131072,
                                            .default_sliding_window = 4096},
                                           {.model_type = "qwen2",
                                            .class_prefix = "Qwen2",
                                            .has_qkv_bias = true,
                                            .window_rule = WindowRule::kFromMaxWindowLayers,
                                            .default_num_kv_heads = 32,
                                            .default_max_positions = 32768,
                                            .default_sliding_window = 4096},
                                           {.model_type = "qwen3",
                                            .class_prefix = "Qwen3",
                                            .has_qk_norm = true,
                                            .window_rule = WindowRule::kFromMaxWindowLayers,
                                            .reads_attention_bias = true,
                                            .default_head_size = 128,
                                            .default_num_kv_heads = 32,
                                            .default_max_positions = 32768,
                                            .default_sliding_window = 4096},
                                           {.model_type = "phi3",
                                            .class_prefix = "Phi3",
                                            .has_fused_projections = true,
                                            .window_rule = WindowRule::kAllLayers,
                                            .reads_phi3_rope = true,
                                            .default_max_positions = 4096,
                                            .default_rms_norm_epsilon = 1e-5F},
                                           {.model_type = "granite",
                                            .class_prefix = "Granite",
                                            .reads_attention_bias = true,
                                            .reads_mlp_bias = true,
                                            .reads_multipliers = true},
                                           {.model_type = "smollm3",
                                            .class_prefix = "SmolLM3",
                                            .window_rule = WindowRule::kLayersWithoutRope,
                                            .reads_attention_bias = true,
                                            .reads_mlp_bias = true,
                                            .reads_no_rope_layers = true,
                                            .default_num_kv_heads = 4,
                                            .default_max_positions = 32768,
                                            .default_rope_theta = 2000000,
                                            .ties_embeddings_by_default = true}};

// Ministral is transformers' name for a Mistral with layer_types. Early checkpoints use "LLaMA".
std::string NormalizeName(const JsonNode& name) {
  std::string normalized = absl::AsciiStrToLower(name.GetString().value_or(""));
  if (normalized.starts_with("ministral")) normalized.erase(2, 2);
  return normalized;
}

// A class without an LM head, such as LlamaModel, is complete if its embeddings are tied.
bool MatchesClassName(const Architecture& architecture, const JsonNode& class_name) {
  return std::ranges::any_of(std::array{"ForCausalLM", "Model"}, [&](const char* suffix) {
    return absl::EqualsIgnoreCase(NormalizeName(class_name),
                                  absl::StrCat(architecture.class_prefix, suffix));
  });
}

}  // namespace

absl::StatusOr<Architecture> ReadArchitecture(const JsonNode& config) {
  std::vector<JsonNode> class_names;
  if (const JsonNode node = config["architectures"]; node.json().is_array()) {
    ASSIGN_OR_RETURN(class_names, node.GetArrayElements());
  } else if (!node.is_null()) {
    class_names.push_back(node);
  }
  const JsonNode model_type = config["model_type"];
  if (class_names.empty() && model_type.is_null()) {
    return InvalidArgument("neither architectures nor model_type is given");
  }
  for (const Architecture& architecture : kArchitectures) {
    const auto matches_architecture = [&](const JsonNode& name) {
      return MatchesClassName(architecture, name);
    };
    if (std::ranges::all_of(class_names, matches_architecture) &&
        (model_type.is_null() || NormalizeName(model_type) == architecture.model_type)) {
      return architecture;
    }
  }

  constexpr int kMaxReportedNames = 4;
  const auto reported_names = class_names | std::views::take(kMaxReportedNames) |
                              std::views::transform(&JsonNode::FormatValue) |
                              std::ranges::to<std::vector>();
  const auto format_class_name = [](std::string* output, const Architecture& architecture) {
    absl::StrAppend(output, architecture.class_prefix, "ForCausalLM");
  };
  return InvalidArgument(
      "architectures [%s] with model_type %s is not supported; the supported architectures are %s",
      absl::StrJoin(reported_names, ", "), model_type.FormatValue(),
      absl::StrJoin(kArchitectures, ", ", format_class_name));
}

}  // namespace caravan
