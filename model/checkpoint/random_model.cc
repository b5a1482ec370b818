#include "model/checkpoint/random_model.h"

#include <set>

#include "base/files.h"
#include "base/json.h"
#include "base/status.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/random_weights.h"
#include "model/checkpoint/synthetic_tokenizer.h"

namespace caravan {
namespace {

struct ShapePreset {
  absl::string_view name;
  absl::string_view config_json;
};

// In the transformers 4 format, which has the widest tool support.
constexpr ShapePreset kShapePresets[] = {
    {"135M", R"({
      "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
      "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
      "max_position_embeddings": 8192, "rope_theta": 100000.0})"},
    {"1.1B", R"({
      "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22,
      "num_attention_heads": 32, "num_key_value_heads": 4, "tie_word_embeddings": false,
      "max_position_embeddings": 8192, "rope_theta": 10000.0})"},
    {"8B", R"({
      "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
      "tie_word_embeddings": false, "max_position_embeddings": 131072, "rope_theta": 500000.0,
      "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                       "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}})"},
    {"tiny", R"({
      "vocab_size": 503, "hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2,
      "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
      "tie_word_embeddings": false, "max_position_embeddings": 2048, "rope_theta": 10000.0})"},
};

const char* GetTorchDTypeName(DType dtype) {
  if (dtype == DType::kFp32) return "float32";
  return dtype == DType::kBf16 ? "bfloat16" : "float16";
}

absl::Status WriteConfig(const ModelConfig& config, const RandomModelOptions& options,
                         const std::filesystem::path& output_directory) {
  ASSIGN_OR_RETURN(Json json, ParseJson(options.config_json));
  std::set<TokenId> eos_token_ids(config.eos_token_ids.begin(), config.eos_token_ids.end());
  eos_token_ids.insert(config.vocab_size - 1);
  json["eos_token_id"] =
      eos_token_ids.size() == 1 ? Json(*eos_token_ids.begin()) : Json(eos_token_ids);
  json[json.contains("dtype") ? "dtype" : "torch_dtype"] = GetTorchDTypeName(options.dtype);
  if (json.value("model_type", Json()) == "llama") {
    json["architectures"] = Json::array({"LlamaForCausalLM"});
  }
  return WriteFile(output_directory / kConfigFile, json.dump(2) + "\n");
}

absl::Status WriteTokenizer(int vocab_size, const std::filesystem::path& output_directory) {
  // This class makes transformers load tokenizer.json unmodified.
  const Json tokenizer_config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                                 {"eos_token", kSyntheticEosToken}};
  RETURN_IF_ERROR(
      WriteFile(output_directory / kTokenizerConfigFile, tokenizer_config.dump(2) + "\n"));
  return WriteFile(output_directory / kTokenizerFile, BuildSyntheticTokenizerJson(vocab_size));
}

}  // namespace

absl::StatusOr<std::string> GetShapeConfigJson(absl::string_view shape_name) {
  for (const auto& [name, config_json] : kShapePresets) {
    if (name != shape_name) continue;
    ASSIGN_OR_RETURN(Json json, ParseJson(config_json));
    json["model_type"] = "llama";
    json["hidden_act"] = "silu";
    json["rms_norm_eps"] = 1e-5;
    return json.dump(2);
  }
  return InvalidArgument("unknown shape \"%s\"; the shapes are 135M, 1.1B, 8B and tiny",
                         shape_name);
}

absl::Status WriteRandomModel(const RandomModelOptions& options,
                              const std::filesystem::path& output_directory) {
  ASSIGN_OR_RETURN(const ModelConfig config, ParseModelConfig(options.config_json));
  if (!config.quantization.method.empty()) {
    return InvalidArgument("random weights are not quantized; remove quantization_config");
  }
  if (config.vocab_size < kMinSyntheticVocabSize) {
    return InvalidArgument(
        "vocab_size must be at least %d, for 256 byte tokens and an EOS token, not %d",
        kMinSyntheticVocabSize, config.vocab_size);
  }
  for (const char* name : {kConfigFile, kGenerationConfigFile, kTokenizerFile, kTokenizerConfigFile,
                           kWeightsFile, kShardIndexFile}) {
    if (PathExists(output_directory / name)) {
      return absl::AlreadyExistsError(absl::StrFormat(
          "%s already contains %s; choose another directory", output_directory.string(), name));
    }
  }
  RETURN_IF_ERROR(WriteRandomWeights(config, options, output_directory));
  RETURN_IF_ERROR(WriteTokenizer(config.vocab_size, output_directory));
  // config.json is written last, so its presence implies a complete checkpoint.
  return WriteConfig(config, options, output_directory);
}

}  // namespace caravan
