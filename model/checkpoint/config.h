#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "kernels/model_shape.h"
#include "model/checkpoint/quantization/quantization_config.h"

namespace caravan {

// The sampling parameters that generation_config.json recommends.
struct SamplingDefaults {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

// A linear layer or the embeddings.
struct MatrixModule {
  std::string name;  // Such as "model.layers.0.mlp.up_proj".
  int64_t num_parameters;
  bool is_embedding = false;
};

struct ModelConfig {
  // Elements per token and layer in the queries (and in the attention output).
  int GetQuerySize() const { return num_heads * head_size; }

  // Elements per token and layer in the keys (and in the values).
  int GetKvSize() const { return num_kv_heads * head_size; }

  // Elements per token and layer in the queries, keys, values and attention output combined.
  int GetQkvAndOutputSize() const { return 2 * (GetQuerySize() + GetKvSize()); }

  // The parameter counts below cover matrices only: they exclude norm weights and biases.

  // One decoder layer.
  int64_t CountLayerParameters() const {
    return int64_t{hidden_size} * (GetQkvAndOutputSize() + 3 * intermediate_size);
  }

  // All decoder layers.
  int64_t CountDecoderParameters() const { return num_layers * CountLayerParameters(); }

  // The embedding table. The LM head has the same size.
  int64_t CountEmbeddingParameters() const { return int64_t{vocab_size} * hidden_size; }

  // The GEMM operands of one decode step: all decoder layers and the LM head.
  int64_t CountGemmParameters() const {
    return CountDecoderParameters() + CountEmbeddingParameters();
  }

  // The entire model. Tied embeddings are counted once.
  int64_t CountMatrixParameters() const {
    return CountGemmParameters() + (has_tied_embeddings ? 0 : CountEmbeddingParameters());
  }

  // Includes the LM head even if it is tied.
  std::vector<MatrixModule> ListMatrixModules() const;

  // The largest of the layers' sliding windows, or INT_MAX if a layer has none.
  int GetMaxWindowSize() const;

  // Adds `token` to eos_token_ids, unless it is outside the vocabulary and so cannot be generated.
  void AddEosToken(TokenId token);

  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_size = 0;
  int context_length = 0;  // max_position_embeddings, extended by any RoPE scaling.
  float rms_norm_epsilon = 0;
  bool has_tied_embeddings = false;
  bool has_fused_projections = false;  // The checkpoint stores qkv_proj and gate_up_proj.
  bool has_qkv_bias = false;
  bool has_attention_output_bias = false;
  bool has_mlp_bias = false;
  bool has_qk_norm = false;  // QK-norm: an RMSNorm on each query head and key head.
  std::vector<LayerAttention> layer_attention;  // [num_layers]
  RopeConfig rope;
  QuantizationConfig quantization;

  std::optional<float> attention_scale;  // 1 / sqrt(head_size) by default.
  float embedding_scale = 1;
  float residual_scale = 1;  // Multiplies the outputs of attention and of the MLP.
  float logit_divisor = 1;

  std::vector<TokenId> eos_token_ids;  // Sorted, unique and below vocab_size; may be empty.
  SamplingDefaults sampling_defaults;
};

// Reads config.json, and generation_config.json and kQuantizationFiles if they exist.
absl::StatusOr<ModelConfig> LoadModelConfig(const std::filesystem::path& model_directory);

// Parses the contents of a config.json.
absl::StatusOr<ModelConfig> ParseModelConfig(absl::string_view config_json);

}  // namespace caravan
