#include "model/weights.h"

#include <array>
#include <cstring>
#include <span>
#include <string>

#include "base/status.h"
#include "model/matrix_loader.h"

namespace caravan {
namespace {

ShardedModule MakeReplicatedModule(const std::string& name, int dimension_size) {
  return {name, dimension_size, {0, dimension_size}};
}

class CheckpointLoader {
 public:
  CheckpointLoader(const ModelConfig& config, const ModelPartition& partition,
                   const Checkpoint& checkpoint, const WeightPlan& plan, int num_threads,
                   Device& device)
      : config_(config),
        partition_(partition),
        checkpoint_(checkpoint),
        matrix_loader_(checkpoint, config.quantization, plan, num_threads, device),
        device_(device) {}

  absl::StatusOr<Matrix> LoadVocabMatrix(const std::string& name, bool is_embedding) {
    return matrix_loader_.LoadVocabMatrix(
        {name, config_.vocab_size, config_.hidden_size, partition_.vocab}, is_embedding);
  }

  absl::StatusOr<Vector> LoadFinalNorm() {
    ASSIGN_OR_RETURN(std::vector<float> weights, ReadNorm("model.norm"));
    for (float& weight : weights) weight /= config_.logit_divisor;
    return device_.LoadVector(TensorView::FromSpan(weights));
  }

  absl::StatusOr<Weights::Layer> LoadLayer(int layer_index) {
    const std::string prefix = absl::StrCat("model.layers.", layer_index, ".");
    const LayerProjections projections(config_, partition_, layer_index);
    Weights::Layer layer{};
    ASSIGN_OR_RETURN(const auto attention_norm, ReadNorm(prefix + "input_layernorm"));
    ASSIGN_OR_RETURN(layer.attention_norm,
                     device_.LoadVector(TensorView::FromSpan(attention_norm)));
    RETURN_IF_ERROR(LoadAttention(prefix + "self_attn.", projections, attention_norm, layer));
    ASSIGN_OR_RETURN(const auto mlp_norm, ReadNorm(prefix + "post_attention_layernorm"));
    ASSIGN_OR_RETURN(layer.mlp_norm, device_.LoadVector(TensorView::FromSpan(mlp_norm)));
    RETURN_IF_ERROR(LoadMlp(projections, mlp_norm, layer));
    return layer;
  }

 private:
  absl::Status LoadAttention(const std::string& prefix, const LayerProjections& projections,
                             std::span<const float> norm_weights, Weights::Layer& layer) {
    const auto& qkv = projections.qkv;
    ASSIGN_OR_RETURN(layer.qkv, LoadColumnParallel(qkv, MatrixKind::kLinear, norm_weights));
    if (config_.has_qkv_bias) {
      ASSIGN_OR_RETURN(layer.qkv_bias, LoadConcatenatedVector(".bias", qkv));
    }
    if (config_.has_qk_norm) {
      const std::array norms = {MakeReplicatedModule(prefix + "q_norm", config_.head_size),
                                MakeReplicatedModule(prefix + "k_norm", config_.head_size)};
      ASSIGN_OR_RETURN(layer.qk_norm, LoadConcatenatedVector(".weight", norms));
    }
    ASSIGN_OR_RETURN(layer.attention_output, LoadRowParallel(projections.attention_output));
    if (config_.has_attention_output_bias) {
      ASSIGN_OR_RETURN(
          layer.attention_output_bias,
          LoadBias(MakeReplicatedModule(projections.attention_output.name, config_.hidden_size)));
    }
    return absl::OkStatus();
  }

  absl::Status LoadMlp(const LayerProjections& projections, std::span<const float> norm_weights,
                       Weights::Layer& layer) {
    const auto& gate_up = projections.gate_up;
    ASSIGN_OR_RETURN(layer.gate_up, LoadColumnParallel(gate_up, MatrixKind::kGated, norm_weights));
    ASSIGN_OR_RETURN(layer.down, LoadRowParallel(projections.down));
    if (config_.has_mlp_bias) {
      ASSIGN_OR_RETURN(layer.gate_up_bias.gate, LoadBias(gate_up[0]));
      ASSIGN_OR_RETURN(layer.gate_up_bias.up, LoadBias(gate_up[1]));
      ASSIGN_OR_RETURN(layer.down_bias,
                       LoadBias(MakeReplicatedModule(projections.down.name, config_.hidden_size)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Vector> LoadBias(const ShardedModule& module) {
    return LoadConcatenatedVector(".bias", {&module, 1});
  }

  // A column-parallel matrix reads the residual stream, and is sharded by its outputs.
  absl::StatusOr<Matrix> LoadColumnParallel(std::span<const ShardedModule> modules, MatrixKind kind,
                                            std::span<const float> norm_weights) {
    std::vector<MatrixSlice> slices;
    for (const auto& [name, dimension_size, range] : modules) {
      slices.push_back({name, dimension_size, config_.hidden_size, range});
    }
    return matrix_loader_.LoadLinear(slices, kind, /*input_magnitudes=*/norm_weights);
  }

  // A row-parallel matrix adds to the residual stream, and is sharded by its inputs.
  absl::StatusOr<Matrix> LoadRowParallel(const ShardedModule& module) {
    const MatrixSlice slice = {.module_name = module.name,
                               .num_rows = config_.hidden_size,
                               .num_columns = module.dimension_size,
                               .columns = module.range};
    return matrix_loader_.LoadLinear({&slice, 1}, MatrixKind::kLinear);
  }

  absl::StatusOr<std::vector<float>> ReadNorm(const std::string& name) const {
    return ReadConcatenatedVector(".weight",
                                  std::array{MakeReplicatedModule(name, config_.hidden_size)});
  }

  absl::StatusOr<std::vector<float>> ReadConcatenatedVector(
      const char* suffix, std::span<const ShardedModule> modules) const {
    std::vector<float> values;
    for (const auto& [name, dimension_size, range] : modules) {
      ASSIGN_OR_RETURN(const TensorView view, checkpoint_.GetVector(name + suffix, dimension_size));
      values.resize(values.size() + range.length);
      view.SliceColumns(range.offset, range.length)
          .ReadRow(0, &values[values.size() - range.length]);
    }
    return values;
  }

  absl::StatusOr<Vector> LoadConcatenatedVector(const char* suffix,
                                                std::span<const ShardedModule> modules) {
    ASSIGN_OR_RETURN(const std::vector<float> values, ReadConcatenatedVector(suffix, modules));
    return device_.LoadVector(TensorView::FromSpan(values));
  }

  const ModelConfig& config_;
  const ModelPartition& partition_;
  const Checkpoint& checkpoint_;
  MatrixLoader matrix_loader_;
  Device& device_;
};

bool HasWeights(const Checkpoint& checkpoint, const std::string& module_name) {
  return checkpoint.HasTensor(module_name + ".weight") ||
         IsStoredQuantized(checkpoint, module_name);
}

// As in transformers, a stored LM head that differs from the embeddings overrides
// tie_word_embeddings.
bool HasUntiedLmHead(const ModelConfig& config, const Checkpoint& checkpoint) {
  if (!config.has_tied_embeddings) return true;
  if (!HasWeights(checkpoint, "lm_head") || !HasWeights(checkpoint, "model.embed_tokens"))
    return false;
  const auto get_matrix = [&](const char* name) {
    return checkpoint.GetMatrix(name, config.vocab_size, config.hidden_size);
  };
  const absl::StatusOr<TensorView> lm_head = get_matrix("lm_head.weight");
  const absl::StatusOr<TensorView> embeddings = get_matrix("model.embed_tokens.weight");
  if (!lm_head.ok() || !embeddings.ok() || lm_head->dtype != embeddings->dtype) return true;
  const size_t num_bytes =
      static_cast<size_t>(config.vocab_size) * config.hidden_size * GetDTypeSize(lm_head->dtype);
  return std::memcmp(lm_head->data, embeddings->data, num_bytes) != 0;
}

}  // namespace

absl::StatusOr<Weights> Weights::Load(const ModelConfig& config, const ModelPartition& partition,
                                      const Checkpoint& checkpoint, const WeightPlan& plan,
                                      int num_threads, Device& device) {
  CheckpointLoader loader(config, partition, checkpoint, plan, num_threads, device);
  Weights weights{};
  // A checkpoint may store either of two tied tensors.
  const bool has_only_lm_head = config.has_tied_embeddings && HasWeights(checkpoint, "lm_head") &&
                                !HasWeights(checkpoint, "model.embed_tokens");
  ASSIGN_OR_RETURN(weights.embeddings,
                   loader.LoadVocabMatrix(has_only_lm_head ? "lm_head" : "model.embed_tokens",
                                          /*is_embedding=*/true));
  for (int layer_index = 0; layer_index < config.num_layers; ++layer_index) {
    ASSIGN_OR_RETURN(weights.layers.emplace_back(), loader.LoadLayer(layer_index));
  }
  ASSIGN_OR_RETURN(weights.final_norm, loader.LoadFinalNorm());
  weights.lm_head = weights.embeddings;
  if (HasUntiedLmHead(config, checkpoint)) {
    ASSIGN_OR_RETURN(weights.lm_head, loader.LoadVocabMatrix("lm_head", /*is_embedding=*/false));
  }
  checkpoint.ReleasePages();
  return weights;
}

}  // namespace caravan
