#include "model/checkpoint/config.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/json.h"
#include "base/json_node.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/layer_attention.h"
#include "model/checkpoint/quantization/config_parser.h"
#include "model/checkpoint/rope.h"

namespace caravan {
namespace {

// These limits exceed every Llama model, and guarantee that sums of sizes do not overflow an int.
constexpr int kMaxVocabSize = 1 << 22;
constexpr int kMaxDimension = 1 << 18;
constexpr int kMaxLayers = 1 << 10;
constexpr int kMaxHeads = 1 << 10;

// The keys of generation_config.json that make transformers' generate restrict its output.
constexpr const char* kUnsupportedGenerationKeys[] = {
    "bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id",
    "sequence_bias", "stop_strings",          "suppress_tokens"};

// The keys that are only defaults of a request's parameters.
constexpr const char* kSamplingDefaultKeys[] = {"temperature", "top_k", "top_p", "min_p",
                                                "repetition_penalty"};

absl::Status CheckSupportedFeatures(const JsonNode& root) {
  // transformers applies these keys to every architecture.
  for (const char* key : {"attention_chunk_size", "configuration_files", "per_layer_config"}) {
    if (!root[key].json().empty()) return root[key].MakeUnsupportedError();
  }
  RETURN_IF_ERROR(root["is_causal"].CheckNullOrEquals(true));
  if (root["hidden_act"].json() == "swish") return absl::OkStatus();  // A synonym of "silu".
  return root["hidden_act"].CheckNullOrEquals("silu");
}

absl::StatusOr<int> ReadDimension(const JsonNode& node) {
  ASSIGN_OR_RETURN(const int dimension, node.GetInt(1, kMaxDimension));
  if (dimension % 8 != 0) return node.MakeExpectedError("a multiple of 8");
  return dimension;
}

absl::Status ReadBiases(const JsonNode& root, const Architecture& architecture,
                        ModelConfig& config) {
  if (architecture.reads_attention_bias) {
    ASSIGN_OR_RETURN(config.has_attention_output_bias, root["attention_bias"].GetBool(false));
  }
  config.has_qkv_bias = architecture.has_qkv_bias || config.has_attention_output_bias;
  if (architecture.reads_mlp_bias) {
    ASSIGN_OR_RETURN(config.has_mlp_bias, root["mlp_bias"].GetBool(false));
  }
  return absl::OkStatus();
}

absl::Status ReadMultipliers(const JsonNode& root, ModelConfig& config) {
  ASSIGN_OR_RETURN(config.attention_scale, root["attention_multiplier"].GetPositiveFloat(1));
  ASSIGN_OR_RETURN(config.embedding_scale, root["embedding_multiplier"].GetPositiveFloat(1));
  ASSIGN_OR_RETURN(config.residual_scale, root["residual_multiplier"].GetPositiveFloat(1));
  ASSIGN_OR_RETURN(config.logit_divisor, root["logits_scaling"].GetPositiveFloat(1));
  return absl::OkStatus();
}

absl::Status ReadAttentionShape(const JsonNode& root, const Architecture& architecture,
                                ModelConfig& config) {
  ASSIGN_OR_RETURN(config.num_heads, root["num_attention_heads"].GetInt(1, kMaxHeads));
  // An explicit null, or a default that does not divide num_heads, means multi-head attention.
  const int default_num_kv_heads = architecture.default_num_kv_heads;
  const bool uses_default_kv_heads = default_num_kv_heads > 0 &&
                                     config.num_heads % default_num_kv_heads == 0 &&
                                     !root.json().contains("num_key_value_heads");
  ASSIGN_OR_RETURN(
      config.num_kv_heads,
      root["num_key_value_heads"].GetInt(
          1, kMaxHeads, uses_default_kv_heads ? default_num_kv_heads : config.num_heads));
  if (config.num_heads % config.num_kv_heads != 0) {
    return InvalidArgument("num_attention_heads %d is not a multiple of num_key_value_heads %d",
                           config.num_heads, config.num_kv_heads);
  }
  const JsonNode head_dim = root["head_dim"];
  int default_head_size = architecture.default_head_size;
  if (head_dim.is_null() && default_head_size == 0) {
    if (config.hidden_size % config.num_heads != 0) {
      return InvalidArgument(
          "head_dim is missing, and hidden_size %d is not a multiple of num_attention_heads %d",
          config.hidden_size, config.num_heads);
    }
    default_head_size = config.hidden_size / config.num_heads;
  }
  ASSIGN_OR_RETURN(config.head_size, head_dim.GetInt(1, kMaxDimension, default_head_size));
  if (config.head_size % kHeadSizeMultiple != 0 || config.head_size > kMaxHeadSize) {
    return InvalidArgument("head_dim %d is not supported; it must be a multiple of %d, up to %d",
                           config.head_size, kHeadSizeMultiple, kMaxHeadSize);
  }
  return absl::OkStatus();
}

absl::Status AddEosTokens(const JsonNode& root, ModelConfig& config) {
  const JsonNode node = root["eos_token_id"];
  if (node.is_null()) return absl::OkStatus();
  for (const JsonNode& element : node.GetArrayElements().value_or(std::vector{node})) {
    ASSIGN_OR_RETURN(const TokenId token, element.GetInt(0, kMaxVocabSize));
    config.AddEosToken(token);
  }
  return absl::OkStatus();
}

// Sets `value` if `node` is a number from `min` to `max`. Any other value is logged instead of
// rejected, because the model can be served without a default.
template <typename T>
void ReadSamplingDefault(const JsonNode& node, T min, T max, std::optional<T>& value) {
  if (node.is_null()) return;
  if (node.json().is_number() && node.json().get<double>() >= min &&
      node.json().get<double>() <= max) {
    value = node.json().get<T>();
    return;
  }
  const absl::Status error = node.MakeExpectedError(absl::StrCat("from ", min, " to ", max));
  spdlog::warn("{}: {}; it is not used as a default", kGenerationConfigFile,
               std::string(error.message()));
}

SamplingDefaults ReadSamplingDefaults(const JsonNode& root) {
  SamplingDefaults defaults;
  ReadSamplingDefault(root["temperature"], 0.0F, 100.0F, defaults.temperature);
  ReadSamplingDefault(root["top_k"], -1, kMaxVocabSize, defaults.top_k);
  ReadSamplingDefault(root["top_p"], 1e-9F, 1.0F, defaults.top_p);
  ReadSamplingDefault(root["min_p"], 0.0F, 1.0F, defaults.min_p);
  ReadSamplingDefault(root["repetition_penalty"], 0.01F, 100.0F, defaults.repetition_penalty);
  return defaults;
}

absl::Status MergeGenerationConfig(absl::string_view generation_config_json, ModelConfig& config) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(generation_config_json));
  const JsonNode root(json);
  RETURN_IF_ERROR(root.CheckIsObject());
  for (const char* key : kUnsupportedGenerationKeys) {
    if (root[key].json().empty()) continue;
    return InvalidArgument(
        "%s is not supported; remove it, and set bad_words, logit_bias or stop in each request "
        "instead",
        key);
  }
  config.sampling_defaults = ReadSamplingDefaults(root);
  std::vector<std::string> sampling_defaults;
  for (const char* key : kSamplingDefaultKeys) {
    if (!root[key].is_null())
      sampling_defaults.push_back(absl::StrCat(key, " ", root[key].FormatValue()));
  }
  if (!sampling_defaults.empty()) {
    spdlog::info("{} recommends {}; the OpenAI API applies these defaults, and gRPC does not",
                 kGenerationConfigFile, absl::StrJoin(sampling_defaults, ", "));
  }
  return AddEosTokens(root, config);
}

absl::Status MergeQuantizationFile(const std::filesystem::path& model_directory,
                                   ModelConfig& config) {
  for (const auto& [file_name, default_method] : kQuantizationFiles) {
    const std::filesystem::path path = model_directory / file_name;
    if (!config.quantization.method.empty() || !PathExists(path)) continue;
    ASSIGN_OR_RETURN(const std::string file_json, ReadFile(path));
    auto quantization = ParseQuantizationFile(file_json, default_method, config);
    if (!quantization.ok()) return WithContext(path.string(), quantization.status());
    config.quantization = *std::move(quantization);
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<MatrixModule> ModelConfig::ListMatrixModules() const {
  std::vector<MatrixModule> modules = {{"model.embed_tokens", CountEmbeddingParameters(), true},
                                       {"lm_head", CountEmbeddingParameters()}};
  for (int layer_index = 0; layer_index < num_layers; ++layer_index) {
    // One dimension of each matrix is the hidden size.
    const auto add_module = [&](const char* name, int64_t other_dimension) {
      modules.push_back(
          {absl::StrCat("model.layers.", layer_index, ".", name), other_dimension * hidden_size});
    };
    if (has_fused_projections) {
      add_module("self_attn.qkv_proj", GetQuerySize() + 2 * GetKvSize());
      add_module("mlp.gate_up_proj", int64_t{2} * intermediate_size);
    } else {
      add_module("self_attn.q_proj", GetQuerySize());
      add_module("self_attn.k_proj", GetKvSize());
      add_module("self_attn.v_proj", GetKvSize());
      add_module("mlp.gate_proj", intermediate_size);
      add_module("mlp.up_proj", intermediate_size);
    }
    add_module("self_attn.o_proj", GetQuerySize());
    add_module("mlp.down_proj", intermediate_size);
  }
  return modules;
}

int ModelConfig::GetMaxWindowSize() const {
  return std::ranges::max(layer_attention, {}, &LayerAttention::window_size).window_size;
}

void ModelConfig::AddEosToken(TokenId token) {
  const auto insertion_point = std::ranges::lower_bound(eos_token_ids, token);
  const bool is_duplicate = insertion_point != eos_token_ids.end() && *insertion_point == token;
  if (token < vocab_size && !is_duplicate) eos_token_ids.insert(insertion_point, token);
}

absl::StatusOr<ModelConfig> ParseModelConfig(absl::string_view config_json) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(config_json));
  const JsonNode root(json);
  RETURN_IF_ERROR(root.CheckIsObject());
  ASSIGN_OR_RETURN(const Architecture architecture, ReadArchitecture(root));
  RETURN_IF_ERROR(CheckSupportedFeatures(root));
  ModelConfig config = {.has_fused_projections = architecture.has_fused_projections,
                        .has_qk_norm = architecture.has_qk_norm};
  ASSIGN_OR_RETURN(config.vocab_size, root["vocab_size"].GetInt(1, kMaxVocabSize));
  ASSIGN_OR_RETURN(config.hidden_size, ReadDimension(root["hidden_size"]));
  ASSIGN_OR_RETURN(config.intermediate_size, ReadDimension(root["intermediate_size"]));
  ASSIGN_OR_RETURN(config.num_layers, root["num_hidden_layers"].GetInt(1, kMaxLayers));
  RETURN_IF_ERROR(ReadAttentionShape(root, architecture, config));
  RETURN_IF_ERROR(ReadBiases(root, architecture, config));
  if (architecture.reads_multipliers) RETURN_IF_ERROR(ReadMultipliers(root, config));
  ASSIGN_OR_RETURN(config.layer_attention,
                   ReadLayerAttention(root, architecture, config.num_layers));
  ASSIGN_OR_RETURN(config.rms_norm_epsilon,
                   root["rms_norm_eps"].GetPositiveFloat(architecture.default_rms_norm_epsilon));
  ASSIGN_OR_RETURN(config.has_tied_embeddings,
                   root["tie_word_embeddings"].GetBool(architecture.ties_embeddings_by_default));
  ASSIGN_OR_RETURN(ScaledRope scaled_rope, ReadRope(root, architecture, config.head_size));
  config.rope = std::move(scaled_rope.rope);
  config.context_length = scaled_rope.context_length;
  RETURN_IF_ERROR(AddEosTokens(root, config));
  ASSIGN_OR_RETURN(config.quantization, ParseEmbeddedQuantizationConfig(config_json, config));
  return config;
}

absl::StatusOr<ModelConfig> LoadModelConfig(const std::filesystem::path& model_directory) {
  const std::filesystem::path config_path = model_directory / kConfigFile;
  ASSIGN_OR_RETURN(const std::string config_json, ReadFile(config_path));
  absl::StatusOr<ModelConfig> config = ParseModelConfig(config_json);
  if (!config.ok()) return WithContext(config_path.string(), config.status());
  RETURN_IF_ERROR(MergeQuantizationFile(model_directory, *config));

  const std::filesystem::path generation_config_path = model_directory / kGenerationConfigFile;
  const absl::StatusOr<std::string> generation_config_json = ReadFile(generation_config_path);
  if (absl::IsNotFound(generation_config_json.status())) return config;
  RETURN_IF_ERROR(generation_config_json.status());
  RETURN_IF_ERROR(WithContext(generation_config_path.string(),
                              MergeGenerationConfig(*generation_config_json, *config)));
  return config;
}

}  // namespace caravan
