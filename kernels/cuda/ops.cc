#include "kernels/cuda/ops.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/kv_pool.h"
#include "kernels/cuda/row_kernels.h"
#include "kernels/cuda/step_context.h"

namespace caravan::cuda {
namespace {

AttentionLayer MakeAttentionLayer(const CudaStepContext& context, Fp32Tensor qkv, int layer) {
  return {.step = context.device_step,
          .qkv = qkv,
          .num_heads = context.shape->num_heads,
          .window_size = context.shape->GetWindowSize(layer),
          .cache = MakeKvLayer(*context.shape, layer)};
}

class CudaOps final : public Ops {
 public:
  CudaOps(cudaStream_t stream, int num_multiprocessors, GemmDispatcher& dispatcher)
      : stream_(stream), num_multiprocessors_(num_multiprocessors), dispatcher_(dispatcher) {}

  void EmbedTokens(StepContext& step, const Matrix& table, TokenId first_token, float scale,
                   Fp32Tensor output) override {
    CudaStepContext& context = ToCudaContext(step);
    context.RecordError(
        cuda::EmbedTokens(stream_, context.device_step, context.workspace->sampled_tokens, table,
                          first_token, scale, output),
        "EmbedTokens");
  }

  void ApplyRmsNorm(StepContext& step, Fp32Tensor input, Vector weight, float epsilon,
                    GemmInput output) override {
    NormalizeRows(ToCudaContext(step), input, nullptr, weight, epsilon, output);
  }

  void RunLinearLayer(StepContext& step, const LinearLayer& layer) override {
    const auto run_gemm = [&](GatedBias bias) {
      RunGemm(step, {layer.input.Cast<Bf16>(), layer.weights, layer.epilogue, layer.output.data,
                     layer.output.stride, bias});
    };
    CudaStepContext& context = ToCudaContext(step);
    if (context.adapters == nullptr || layer.site.matrix_index == AdapterSite::kNoMatrix) {
      return run_gemm(layer.bias);
    }
    context.status.Update(context.adapters->RunLinearLayer(layer, run_gemm));
  }

  void AddBias(StepContext& step, Vector bias, Fp32Tensor values) override {
    ToCudaContext(step).RecordError(cuda::AddBias(stream_, bias.data, values), "AddBias");
  }

  void ApplyQkNorm(StepContext& step, Fp32Tensor qkv, Vector weights, float epsilon) override {
    CudaStepContext& context = ToCudaContext(step);
    context.RecordError(
        cuda::ApplyQkNorm(stream_, MakeAttentionLayer(context, qkv, 0), weights.data, epsilon),
        "ApplyQkNorm");
  }

  void ApplyRopeAndCache(StepContext& step, Fp32Tensor qkv, int layer) override {
    CudaStepContext& context = ToCudaContext(step);
    context.RecordError(cuda::ApplyRopeAndCache(stream_, MakeAttentionLayer(context, qkv, layer),
                                                context.workspace->rope_table,
                                                context.shape->CountRopePairs(layer)),
                        "ApplyRopeAndCache");
  }

  // All layers share one plan, so this computes every token.
  void ComputeAttention(StepContext& step, Fp32Tensor qkv, int layer, AttentionQueries /*queries*/,
                        GemmInput output) override {
    CudaStepContext& context = ToCudaContext(step);
    context.fp8_source = {};
    const AttentionArgs args = {MakeAttentionLayer(context, qkv, layer),
                                context.workspace->split_kv, output.Cast<Bf16>(),
                                context.shape->group_size(), context.shape->GetLog2ScoreScale()};
    if (const int num_tasks = context.num_prefill_tasks; num_tasks > 0) {
      context.RecordError(RunAttention(stream_, AttentionKernel::kPrefill, num_tasks, args),
                          "prefill attention");
    }
    if (const int num_tasks = context.num_decode_tasks; num_tasks > 0) {
      context.RecordError(RunAttention(stream_, AttentionKernel::kDecode, num_tasks, args),
                          "decode attention");
    }
  }

  void GatherRows(StepContext& step, Fp32Tensor values) override {
    GatherRowBytes(step, values.data, values.stride * sizeof(float));
  }

  void GatherRows(StepContext& step, GemmInput values) override {
    ToCudaContext(step).fp8_source = {};
    GatherRowBytes(step, values.data, values.stride * sizeof(Bf16));
  }

  void ApplyRmsNormToSamples(StepContext& step, Fp32Tensor gathered_rows, int first_sample,
                             Vector weight, float epsilon, GemmInput output) override {
    CudaStepContext& context = ToCudaContext(step);
    NormalizeRows(context, gathered_rows, context.sample_arrays.gathered_rows + first_sample,
                  weight, epsilon, output);
  }

  void SampleTokens(StepContext& step, Fp32Tensor logits, int first_sample) override {
    CudaStepContext& context = ToCudaContext(step);
    const bool has_adjustments = context.sample_arrays.sample_adjustments != nullptr;
    const int max_num_rows = has_adjustments ? kMaxAdjustedRows : logits.num_rows;
    for (int row = 0; row < logits.num_rows; row += max_num_rows) {
      const int num_rows = std::min(max_num_rows, logits.num_rows - row);
      SampleRows(context, {logits.GetRow(row), num_rows, logits.num_columns, logits.stride},
                 first_sample + row);
    }
  }

 private:
  void SampleRows(CudaStepContext& context, Fp32Tensor logits, int first_sample) const {
    const StepQueue::SampleArrays& arrays = context.sample_arrays;
    const SamplingArgs args = {.logits = logits,
                               .requests = arrays.requests + first_sample,
                               .sampled_tokens = context.workspace->sampled_tokens + first_sample,
                               .row_workspaces = context.workspace->sampling_row_workspaces,
                               .segments = context.workspace->sampling_segments,
                               .adjusted_logits = context.workspace->adjusted_logits,
                               .sample_adjustments = arrays.sample_adjustments
                                                         ? arrays.sample_adjustments + first_sample
                                                         : nullptr,
                               .adjustments = arrays.adjustments,
                               .token_bitmasks = arrays.token_bitmasks,
                               .results = arrays.results + first_sample};
    context.RecordError(
        cuda::SampleTokens(stream_, num_multiprocessors_,
                           context.requests.subspan(first_sample, logits.num_rows), args),
        "SampleTokens");
  }

  void NormalizeRows(CudaStepContext& context, Fp32Tensor input, const int* source_rows,
                     Vector weight, float epsilon, GemmInput output) const {
    const Fp8Tensor fp8_output = dispatcher_.GetFusedFp8Buffer(output.Cast<Bf16>());
    context.fp8_source = fp8_output.scales != nullptr ? output : GemmInput{};
    context.RecordError(cuda::ApplyRmsNorm(stream_, input, source_rows, weight.data, epsilon,
                                           output.Cast<Bf16>(), fp8_output),
                        "ApplyRmsNorm");
  }

  void RunGemm(StepContext& step, GemmArgs args) {
    CudaStepContext& context = ToCudaContext(step);
    const GemmInput fp8_source = std::exchange(context.fp8_source, {});
    args.has_fp8_input =
        fp8_source.data == args.input.data && fp8_source.num_rows >= args.input.num_rows;
    if (context.gemm_trace != nullptr) context.gemm_trace->push_back(args);
    context.status.Update(dispatcher_.RunGemm(args));
    if (dispatcher_.QuantizesOutput(args)) context.fp8_source = {args.output, args.input.num_rows};
  }

  void GatherRowBytes(StepContext& step, void* data, int row_bytes) const {
    CudaStepContext& context = ToCudaContext(step);
    context.RecordError(cuda::GatherRows(stream_, context.device_step, data, row_bytes),
                        "GatherRows");
  }

  cudaStream_t stream_;
  const int num_multiprocessors_;
  GemmDispatcher& dispatcher_;
};

}  // namespace

std::unique_ptr<Ops> CreateOps(cudaStream_t stream, int num_multiprocessors,
                               GemmDispatcher& dispatcher) {
  return std::make_unique<CudaOps>(stream, num_multiprocessors, dispatcher);
}

}  // namespace caravan::cuda
