#include "model/decoder.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"

namespace caravan {
namespace {

absl::StatusOr<WeightPlan> ResolveWeightPlan(const ModelConfig& config,
                                             const Checkpoint& checkpoint,
                                             const ModelOptions& options) {
  if (options.weight_plan) return *options.weight_plan;
  // The default plan keeps several quantized types, which no explicit type may request.
  ASSIGN_OR_RETURN(WeightPlan plan, PlanWeights(config, checkpoint, std::nullopt));
  if (plan.dtype == options.weight_dtype) return plan;
  return PlanWeights(config, checkpoint, options.weight_dtype);
}

}  // namespace

ModelShape MakeModelShape(const ModelConfig& config, const ModelOptions& options, Shard shard) {
  const ModelPartition partition(config, shard);
  return {.layers = config.layer_attention,
          .num_heads = partition.heads.length,
          .num_kv_heads = partition.kv_heads.length,
          .head_size = config.head_size,
          .vocab_size = config.vocab_size,
          .rope = config.rope,
          .attention_scale = config.attention_scale,
          .kv = options.kv,
          .limits = options.limits,
          .adapters = options.enables_adapters ? MakeAdapterShape(config, shard) : AdapterShape{}};
}

absl::StatusOr<std::unique_ptr<LlamaDecoder>> LlamaDecoder::Load(const ModelConfig& config,
                                                                 const Checkpoint& checkpoint,
                                                                 const ModelOptions& options,
                                                                 Device& device, Shard shard) {
  std::unique_ptr<LlamaDecoder> decoder(new LlamaDecoder(config, device, shard));
  const ModelShape shape = MakeModelShape(config, options, shard);
  ASSIGN_OR_RETURN(decoder->kv_pool_, device.CreateKvPool(shape));
  ASSIGN_OR_RETURN(decoder->executor_, device.CreateExecutor(shape));
  ASSIGN_OR_RETURN(const WeightPlan plan, ResolveWeightPlan(config, checkpoint, options));
  ASSIGN_OR_RETURN(decoder->weights_, Weights::Load(config, decoder->partition_, checkpoint, plan,
                                                    options.num_load_threads, device));
  RETURN_IF_ERROR(decoder->AllocateActivations(options.limits));
  return decoder;
}

LlamaDecoder::LlamaDecoder(ModelConfig config, Device& device, Shard shard)
    : config_(std::move(config)),
      device_(device),
      ops_(device.ops()),
      communicator_(shard.num_shards > 1 ? device.communicator() : nullptr),
      shard_(shard),
      partition_(config_, shard),
      residual_epsilon_(config_.rms_norm_epsilon /
                        (config_.residual_scale * config_.residual_scale)) {}

absl::StatusOr<std::string> LlamaDecoder::WarmUp() {
  return executor_->WarmUp(std::bind_front(&LlamaDecoder::RunForward, this),
                           std::bind_front(&LlamaDecoder::RunSampling, this));
}

absl::Status LlamaDecoder::SubmitForward(const Batch& batch) {
  return executor_->SubmitForward(batch, *kv_pool_,
                                  std::bind_front(&LlamaDecoder::RunForward, this));
}

absl::Status LlamaDecoder::SubmitSampling(const Batch& batch) {
  return executor_->SubmitSampling(batch, std::bind_front(&LlamaDecoder::RunSampling, this));
}

void LlamaDecoder::RunForward(StepContext& step) {
  int num_tokens = step.num_tokens;
  RowSet row_set = RowSet::kTokens;
  ops_.EmbedTokens(step, weights_.embeddings, partition_.vocab.offset,
                   config_.embedding_scale / config_.residual_scale, residual_.Slice(num_tokens));
  if (communicator_ != nullptr) communicator_->AllReduce(step, residual_.Slice(num_tokens));

  for (int layer_index = 0; layer_index < config_.num_layers; ++layer_index) {
    const Weights::Layer& layer = weights_.layers[layer_index];
    if (layer_index + 1 < config_.num_layers) {
      RunAttention(step, layer_index, AttentionQueries::kAllTokens);
    } else {
      // Once the last layer's keys and values are stored, only the sampled tokens are needed.
      RunAttention(step, layer_index, AttentionQueries::kSampledTokens);
      if (step.num_sampled_tokens == 0) return;
      ops_.GatherRows(step, attention_output_.Slice(num_tokens));
      ops_.GatherRows(step, residual_.Slice(num_tokens));
      num_tokens = step.num_sampled_tokens;
      row_set = RowSet::kSampledTokens;
    }
    const auto get_site = [&](LayerMatrix matrix) {
      return AdapterSite{GetMatrixIndex(layer_index, matrix), row_set};
    };
    AddToResidual(step, attention_output_.Slice(num_tokens), layer.attention_output,
                  layer.attention_output_bias, get_site(LayerMatrix::kAttentionOutput));

    const GemmInput norm_output = norm_output_.Slice(num_tokens);
    ops_.ApplyRmsNorm(step, residual_.Slice(num_tokens), layer.mlp_norm, residual_epsilon_,
                      norm_output);
    ops_.ApplyLinearSwiGlu(step, norm_output, layer.gate_up, layer.gate_up_bias,
                           swiglu_output_.Slice(num_tokens), get_site(LayerMatrix::kGateUp));
    AddToResidual(step, swiglu_output_.Slice(num_tokens), layer.down, layer.down_bias,
                  get_site(LayerMatrix::kDown));
  }
}

// Reads residual_ and writes attention_output_.
void LlamaDecoder::RunAttention(StepContext& step, int layer_index, AttentionQueries queries) {
  const Weights::Layer& layer = weights_.layers[layer_index];
  const GemmInput norm_output = norm_output_.Slice(step.num_tokens);
  const Fp32Tensor qkv = qkv_.Slice(step.num_tokens);
  ops_.ApplyRmsNorm(step, residual_.Slice(step.num_tokens), layer.attention_norm, residual_epsilon_,
                    norm_output);
  ops_.ApplyLinear(step, norm_output, layer.qkv, qkv,
                   {GetMatrixIndex(layer_index, LayerMatrix::kQkv)});
  if (layer.qkv_bias) ops_.AddBias(step, *layer.qkv_bias, qkv);
  if (layer.qk_norm) ops_.ApplyQkNorm(step, qkv, *layer.qk_norm, config_.rms_norm_epsilon);
  ops_.ApplyRopeAndCache(step, qkv, layer_index);
  ops_.ComputeAttention(step, qkv, layer_index, queries, attention_output_.Slice(step.num_tokens));
}

// Every shard has the whole residual, so only shard 0 adds the residual and `bias` to the sum.
void LlamaDecoder::AddToResidual(StepContext& step, GemmInput input, const Matrix& weights,
                                 const std::optional<Vector>& bias, AdapterSite site) {
  const Fp32Tensor residual = residual_.Slice(input.num_rows);
  if (shard_.shard_index == 0) {
    ops_.ApplyLinearAdd(step, input, weights, residual, site);
    if (bias) ops_.AddBias(step, *bias, residual);
  } else {
    ops_.ApplyLinear(step, input, weights, residual, site);
  }
  if (communicator_ != nullptr) communicator_->AllReduce(step, residual);
}

void LlamaDecoder::RunSampling(StepContext& step) {
  for (int first_sample = 0; first_sample < step.num_samples; first_sample += logits_.num_rows) {
    const int num_rows = std::min(logits_.num_rows, step.num_samples - first_sample);
    ops_.ApplyRmsNormToSamples(step, residual_, first_sample, weights_.final_norm,
                               residual_epsilon_, norm_output_.Slice(num_rows));
    ops_.ApplyLinear(step, norm_output_.Slice(num_rows), weights_.lm_head,
                     shard_logits_.Slice(num_rows),
                     {GetLmHeadIndex(config_), RowSet::kSamples, first_sample});
    if (communicator_ != nullptr) {
      communicator_->AllGather(step, shard_logits_.Slice(num_rows), logits_.Slice(num_rows));
    }
    ops_.SampleTokens(step, logits_.Slice(num_rows), first_sample);
  }
}

absl::Status LlamaDecoder::AllocateActivations(const BatchLimits& limits) {
  const int num_tokens = limits.max_num_tokens;
  const int num_logit_rows = std::min(limits.max_num_samples, device_.properties().max_logit_rows);
  const Weights::Layer& layer = weights_.layers.front();
  ASSIGN_OR_RETURN(residual_, device_.AllocateFp32Tensor(num_tokens, config_.hidden_size));
  ASSIGN_OR_RETURN(norm_output_, device_.AllocateGemmInput(std::max(num_tokens, num_logit_rows),
                                                           config_.hidden_size));
  ASSIGN_OR_RETURN(qkv_, device_.AllocateFp32Tensor(num_tokens, layer.qkv.num_outputs));
  ASSIGN_OR_RETURN(attention_output_,
                   device_.AllocateGemmInput(num_tokens, layer.attention_output.num_inputs));
  ASSIGN_OR_RETURN(swiglu_output_, device_.AllocateGemmInput(num_tokens, layer.down.num_inputs));
  ASSIGN_OR_RETURN(logits_, device_.AllocateFp32Tensor(num_logit_rows, config_.vocab_size));
  shard_logits_ = logits_;
  if (communicator_ != nullptr) {
    ASSIGN_OR_RETURN(shard_logits_,
                     device_.AllocateFp32Tensor(num_logit_rows, weights_.lm_head.num_outputs));
  }
  return absl::OkStatus();
}

}  // namespace caravan
