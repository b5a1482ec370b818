#include "kernels/cpu/ops.h"

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/row_ops.h"
#include "kernels/cpu/sampling.h"
#include "kernels/cpu/step_context.h"

namespace caravan::cpu {
namespace {

CpuStepContext& ToCpuContext(StepContext& step) { return static_cast<CpuStepContext&>(step); }

AttentionArgs MakeAttentionArgs(const CpuStepContext& context, Fp32Tensor qkv, int layer) {
  const ModelShape& shape = *context.shape;
  return {.qkv = qkv,
          .num_heads = shape.num_heads,
          .window_size = shape.GetWindowSize(layer),
          .num_rope_pairs = shape.CountRopePairs(layer),
          .score_scale = shape.GetLog2ScoreScale(),
          .kv = context.kv_pool->layer(layer)};
}

class CpuOps final : public Ops {
 public:
  CpuOps(ComputeContext compute_context, LinearRunner& linear_runner)
      : compute_context_(compute_context), linear_runner_(linear_runner) {}

  void EmbedTokens(StepContext& step, const Matrix& table, TokenId first_token, float scale,
                   Fp32Tensor output) override {
    LookUpEmbeddings(compute_context_.thread_pool, table, first_token,
                     ToCpuContext(step).batch->tokens, scale, output);
  }

  void ApplyRmsNorm(StepContext& /*step*/, Fp32Tensor input, Vector weight, float epsilon,
                    GemmInput output) override {
    cpu::ApplyRmsNorm(compute_context_, input, weight, epsilon, output,
                      [](int row) { return row; });
  }

  void RunLinearLayer(StepContext& step, const LinearLayer& layer) override {
    const bool has_site = layer.site.matrix_index != AdapterSite::kNoMatrix;
    linear_runner_.RunGemm(
        compute_context_,
        {layer.input, layer.weights, layer.epilogue, layer.output.data, layer.output.stride,
         layer.bias, has_site ? ToCpuContext(step).adapters : nullptr, layer.site});
  }

  void AddBias(StepContext& /*step*/, Vector bias, Fp32Tensor values) override {
    cpu::AddBias(compute_context_.thread_pool, bias, values);
  }

  void ApplyQkNorm(StepContext& step, Fp32Tensor qkv, Vector weights, float epsilon) override {
    cpu::ApplyQkNorm(compute_context_.thread_pool, *ToCpuContext(step).shape, weights, epsilon,
                     qkv);
  }

  void ApplyRopeAndCache(StepContext& step, Fp32Tensor qkv, int layer) override {
    const CpuStepContext& context = ToCpuContext(step);
    cpu::ApplyRopeAndCache(compute_context_, MakeAttentionArgs(context, qkv, layer), context.plan,
                           context.rope_table);
  }

  void ComputeAttention(StepContext& step, Fp32Tensor qkv, int layer, AttentionQueries queries,
                        GemmInput output) override {
    CpuStepContext& context = ToCpuContext(step);
    const bool skips_tokens =
        queries == AttentionQueries::kSampledTokens && step.num_sampled_tokens < step.num_tokens;
    if (skips_tokens) {
      context.sampled_plan.BuildPlan(*context.batch, context.sampled_tokens.indices(),
                                     *context.shape, compute_context_.thread_pool.num_threads());
    }
    RunAttention(compute_context_, MakeAttentionArgs(context, qkv, layer),
                 skips_tokens ? context.sampled_plan : context.plan, context.worker_scratch,
                 output);
  }

  void GatherRows(StepContext& step, Fp32Tensor values) override {
    CompactRows(ToCpuContext(step).sampled_tokens.indices(), values.data,
                values.stride * sizeof(float));
  }

  void GatherRows(StepContext& step, GemmInput values) override {
    CompactRows(ToCpuContext(step).sampled_tokens.indices(), values.data,
                values.stride * compute_context_.kernels.operand_bytes());
  }

  void ApplyRmsNormToSamples(StepContext& step, Fp32Tensor gathered_rows, int first_sample,
                             Vector weight, float epsilon, GemmInput output) override {
    const CpuStepContext& context = ToCpuContext(step);
    cpu::ApplyRmsNorm(compute_context_, gathered_rows, weight, epsilon, output, [&](int row) {
      return context.sampled_tokens.FindGatheredRow(context.batch->samples[first_sample + row]);
    });
  }

  void SampleTokens(StepContext& step, Fp32Tensor logits, int first_sample) override {
    CpuStepContext& context = ToCpuContext(step);
    cpu::SampleTokens(compute_context_, logits, *context.batch, first_sample,
                      context.worker_scratch, context.results);
  }

 private:
  const ComputeContext compute_context_;
  LinearRunner& linear_runner_;
};

}  // namespace

std::unique_ptr<Ops> CreateOps(ComputeContext compute_context, LinearRunner& linear_runner) {
  return std::make_unique<CpuOps>(compute_context, linear_runner);
}

}  // namespace caravan::cpu
