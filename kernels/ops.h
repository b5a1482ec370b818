#pragma once

#include "base/ids.h"
#include "kernels/adapters.h"
#include "kernels/tensor.h"

namespace caravan {

// One step of one model: its batch, its KV pool and its scratch memory. A StepExecutor creates it,
// and each device defines a subclass. The token counts may include padding.
struct StepContext {
  int num_tokens = 0;
  int num_sampled_tokens = 0;  // Distinct tokens that have a sample.
  int num_samples = 0;
};

enum class AttentionQueries { kAllTokens, kSampledTokens };

// A linear layer. Each row's adapter updates the product before the epilogue.
struct LinearLayer {
  GemmInput input;
  const Matrix& weights;
  Epilogue epilogue;
  Tensor<void> output;  // A GemmInput for kSwiGlu, and otherwise floats.
  GatedBias bias;       // Only for kSwiGlu.
  AdapterSite site;
};

// The operations of a Llama model. They may run asynchronously, and the executor returns their
// errors.
class Ops {
 public:
  virtual ~Ops() = default;

  // Row i becomes `scale` times row `token i - first_token` of the table, or zeros if there is no
  // such row.
  virtual void EmbedTokens(StepContext& step, const Matrix& table, TokenId first_token, float scale,
                           Fp32Tensor output) = 0;

  virtual void ApplyRmsNorm(StepContext& step, Fp32Tensor input, Vector weight, float epsilon,
                            GemmInput output) = 0;

  virtual void RunLinearLayer(StepContext& step, const LinearLayer& layer) = 0;
  void ApplyLinear(StepContext& step, GemmInput input, const Matrix& weights, Fp32Tensor output,
                   AdapterSite site = {}) {
    RunLinearLayer(step, {input, weights, Epilogue::kStore, output.Cast<void>(), {}, site});
  }
  void ApplyLinearAdd(StepContext& step, GemmInput input, const Matrix& weights, Fp32Tensor sum,
                      AdapterSite site = {}) {
    RunLinearLayer(step, {input, weights, Epilogue::kAdd, sum.Cast<void>(), {}, site});
  }
  // output = silu(input * gate + bias.gate) * (input * up + bias.up)
  void ApplyLinearSwiGlu(StepContext& step, GemmInput input, const Matrix& gate_up, GatedBias bias,
                         GemmInput output, AdapterSite site = {}) {
    RunLinearLayer(step, {input, gate_up, Epilogue::kSwiGlu, output, bias, site});
  }
  virtual void AddBias(StepContext& step, Vector bias, Fp32Tensor values) = 0;

  // A row of `qkv` is its query heads, key heads and value heads. Normalizes each query head with
  // the first half of `weights`, and each key head with the second.
  virtual void ApplyQkNorm(StepContext& step, Fp32Tensor qkv, Vector weights, float epsilon) = 0;
  // Rotates the queries in place, and stores the rotated keys and the values in each token's slot.
  virtual void ApplyRopeAndCache(StepContext& step, Fp32Tensor qkv, int layer) = 0;
  // Causal attention over the KV cache, within the layer's window. The rows of tokens outside
  // `queries` are unspecified.
  virtual void ComputeAttention(StepContext& step, Fp32Tensor qkv, int layer,
                                AttentionQueries queries, GemmInput output) = 0;

  // Moves the rows of the sampled tokens to the first `num_sampled_tokens` rows, in batch order.
  virtual void GatherRows(StepContext& step, Fp32Tensor values) = 0;
  virtual void GatherRows(StepContext& step, GemmInput values) = 0;

  // ApplyRmsNormToSamples and SampleTokens run in the sampling phase. Row i of `output` and of
  // `logits` belongs to sample `first_sample + i`. `gathered_rows` is the output of GatherRows, and
  // `logits` may be overwritten.
  virtual void ApplyRmsNormToSamples(StepContext& step, Fp32Tensor gathered_rows, int first_sample,
                                     Vector weight, float epsilon, GemmInput output) = 0;
  virtual void SampleTokens(StepContext& step, Fp32Tensor logits, int first_sample) = 0;
};

// Collectives among the shards of a model, all of which make the same calls in the same order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Replaces `values` with the sum over all shards, which is identical on every shard.
  virtual void AllReduce(StepContext& step, Fp32Tensor values) = 0;
  // Copies each shard's `input` to its column range in every shard's `output`.
  virtual void AllGather(StepContext& step, Fp32Tensor input, Fp32Tensor output) = 0;
};

}  // namespace caravan
