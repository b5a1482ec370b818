#include "kernels/self_test/tiny_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "base/numbers.h"
#include "base/status.h"
#include "kernels/sampled_tokens.h"

namespace caravan {
namespace {

constexpr int kHiddenSize = 128;
constexpr int kNumKvHeads = 2;
constexpr float kNormEpsilon = 1e-5F;
constexpr float kEmbeddingScale = 1.25F;
// Smaller than the KV cache's window, so that attention skips tiles.
constexpr int kLayerWindowSize = 216;

// Adapters update one matrix of each epilogue.
constexpr AdapterSite kQkvSite = {0};
constexpr AdapterSite kOutputSite = {1};
constexpr AdapterSite kGateUpSite = {2};

// More than one iteration of the skinny GEMM's K loop.
int GetIntermediateSize(DType weight_dtype) { return weight_dtype == DType::kInt4 ? 2112 : 1088; }

ModelShape MakeSelfTestShape(const SelfTestConfig& config) {
  ModelShape shape = {
      .layers = {{}, {.window_size = kLayerWindowSize}},
      .num_heads = kNumKvHeads * config.group_size,
      .num_kv_heads = kNumKvHeads,
      .head_size = config.head_size,
      .vocab_size = SelfTestModel::kVocabSize,
      .rope = {.attention_factor = 1.05F, .original_length = 256, .dynamic_factor = 2},
      .kv = {.tokens_per_block = SelfTestModel::kTokensPerBlock,
             .dtype = config.kv_dtype,
             .window_size = SelfTestModel::kWindowSize,
             .num_host_blocks = 1},
      .limits = SelfTestModel::kLimits};
  if (config.has_adapters) {
    const int qkv_size = (shape.num_heads + 2 * kNumKvHeads) * config.head_size;
    const int max_size = std::max(qkv_size, 2 * GetIntermediateSize(config.weight_dtype));
    shape.adapters = {.num_matrices = 3, .max_inputs = max_size, .max_outputs = max_size};
  }
  for (int i = 0; i < config.num_rope_pairs; ++i) {
    shape.rope.frequencies.push_back(std::pow(10000.0F, -1.0F * i / config.num_rope_pairs));
    shape.rope.long_frequencies.push_back(shape.rope.frequencies.back() / 2);
  }
  return shape;
}

// The RMS error of a rounding to FP8, which only the GPU makes, is at most 2^-4 / sqrt(3). That is
// half the tolerance of this many roundings to bf16.
constexpr int kRoundingsPerFp8 = 85;

// A rounding to bf16 has a relative error of at most 2^-8. The two devices may round in opposite
// directions, and the errors of different roundings add in quadrature.
double ComputeTolerance(int num_roundings) { return 2 * 0x1p-8 * std::sqrt(num_roundings); }

}  // namespace

SelfTestModel::SelfTestModel(const SelfTestConfig& config, Device& device, Shard shard,
                             bool is_reference)
    : config_(config),
      is_reference_(is_reference),
      shape_(MakeSelfTestShape(config)),
      device_(device),
      vocab_range_(shard.GetColumnRange(kVocabSize)) {}

absl::Status SelfTestModel::LoadModel(std::span<const float> fixed_logits) {
  ASSIGN_OR_RETURN(executor_, device_.CreateExecutor(shape_));
  ASSIGN_OR_RETURN(kv_pool_, device_.CreateKvPool(shape_));
  RETURN_IF_ERROR(kv_pool_->AllocateDeviceTier(kNumBlocks));
  RETURN_IF_ERROR(LoadWeights(fixed_logits));
  if (config_.has_adapters) {
    RETURN_IF_ERROR(LoadAdapter(/*slot=*/0, /*rank=*/32));
    RETURN_IF_ERROR(LoadAdapter(/*slot=*/1, /*rank=*/8));
  }
  return AllocateActivations();
}

// The deltas are small enough that their roundings add little to those of the base model.
absl::Status SelfTestModel::LoadAdapter(AdapterSlot slot, int rank) {
  std::deque<RandomTensor> tensors;
  const auto add_tensor = [&](int num_rows, int num_columns) {
    const uint64_t seed = Mix64(100 * (slot + 1) + tensors.size());
    return tensors.emplace_back(seed, num_rows, num_columns, 0, 1 / std::sqrt(num_columns)).view();
  };
  const auto make_update = [&](int num_inputs, int first_output, int num_outputs) {
    return LowRankUpdate{first_output, add_tensor(rank, num_inputs), add_tensor(num_outputs, rank),
                         /*scale=*/0.3F};
  };
  const int query_size = weights_.attention_output.num_inputs;
  const int kv_size = kNumKvHeads * shape_.head_size;
  const int intermediate_size = weights_.down.num_inputs;
  const std::array<MatrixUpdates, 3> matrices = {
      {{.updates = {make_update(kHiddenSize, 0, query_size),
                    make_update(kHiddenSize, query_size + kv_size, kv_size)}},
       {.updates = {make_update(query_size, 0, kHiddenSize)}},
       {.is_gated = true,
        .updates = {make_update(kHiddenSize, 0, intermediate_size),
                    make_update(kHiddenSize, intermediate_size, intermediate_size)}}}};
  return executor_->LoadAdapter(slot, matrices);
}

absl::StatusOr<Matrix> SelfTestModel::LoadMatrix(const RandomMatrixConfig& config,
                                                 MatrixKind kind) {
  const auto load_view = [&](const TensorView& view) {
    if (kind == MatrixKind::kLinear) return device_.LoadMatrix({&view, 1}, kind);
    const int num_rows = view.num_rows / 2;
    return device_.LoadMatrix(
        std::array{view.SliceRows(0, num_rows), view.SliceRows(num_rows, num_rows)}, kind);
  };
  if (config.dtype == DType::kBf16) return load_view(MakeRandomBf16Matrix(config).view());
  const QuantizedMatrix matrix = MakeRandomQuantizedMatrix(config);
  if (!is_reference_) return device_.LoadMatrix(matrix, kind);
  std::vector<float> weights(matrix.num_rows * matrix.num_inputs);
  for (int row = 0; row < matrix.num_rows; ++row) {
    matrix.DequantizeRow(row, &weights[row * matrix.num_inputs]);
  }
  return load_view(
      {DType::kFp32, matrix.num_rows, matrix.num_inputs, std::as_bytes(std::span(weights)).data()});
}

absl::Status SelfTestModel::LoadWeights(std::span<const float> fixed_logits) {
  const int query_size = shape_.num_heads * shape_.head_size;
  const int qkv_size = query_size + 2 * kNumKvHeads * shape_.head_size;
  const DType dtype = config_.weight_dtype;
  const int intermediate_size = GetIntermediateSize(dtype);
  const auto load_vector = [&](uint64_t seed, int num_columns, float mean) {
    return device_.LoadVector(RandomTensor(Mix64(seed), 1, num_columns, mean, 0.2F).view());
  };
  // Quantized matrices have each kind of group, and one matrix has 16 bits, as checkpoints may.
  ASSIGN_OR_RETURN(weights_.embeddings,
                   LoadMatrix({.seed = 1,
                               .num_outputs = vocab_range_.length,
                               .num_inputs = kHiddenSize,
                               .dtype = dtype == DType::kInt4 ? DType::kInt8 : dtype,
                               .first_output = vocab_range_.offset}));
  ASSIGN_OR_RETURN(weights_.qkv, LoadMatrix({.seed = 2,
                                             .num_outputs = qkv_size,
                                             .num_inputs = kHiddenSize,
                                             .dtype = dtype,
                                             .group_size = kSubgroupSize,
                                             .reverses_inputs = true}));
  ASSIGN_OR_RETURN(weights_.attention_output,
                   LoadMatrix({3, kHiddenSize, query_size, DType::kBf16}));
  ASSIGN_OR_RETURN(weights_.gate_up,
                   LoadMatrix({4, 2 * intermediate_size, kHiddenSize, dtype}, MatrixKind::kGated));
  ASSIGN_OR_RETURN(weights_.down,
                   LoadMatrix({6, kHiddenSize, intermediate_size, dtype, /*group_size=*/256}));
  if (has_fp8_mlp()) {
    RandomMatrixConfig config = {12, kHiddenSize, kHiddenSize, dtype};
    config.allows_8bit_activations = true;
    ASSIGN_OR_RETURN(weights_.fp8_down, LoadMatrix(config));
    config.num_outputs *= 2;
    ASSIGN_OR_RETURN(weights_.fp8_gate_up, LoadMatrix(config, MatrixKind::kGated));
  }
  ASSIGN_OR_RETURN(weights_.norm, load_vector(7, kHiddenSize, 1));
  ASSIGN_OR_RETURN(weights_.qkv_bias, load_vector(8, qkv_size, 0));
  ASSIGN_OR_RETURN(weights_.qk_norm, load_vector(9, 2 * shape_.head_size, 1));
  ASSIGN_OR_RETURN(weights_.gate_up_bias.gate, load_vector(10, intermediate_size, 0));
  ASSIGN_OR_RETURN(weights_.gate_up_bias.up, load_vector(11, intermediate_size, 0));
  ASSIGN_OR_RETURN(weights_.fixed_logits, device_.LoadVector(TensorView::FromSpan(fixed_logits)));
  return absl::OkStatus();
}

absl::Status SelfTestModel::AllocateActivations() {
  auto& tensors = activations_;
  const int num_tokens = kLimits.max_num_tokens;
  const int num_samples = kLimits.max_num_samples;
  for (Fp32Tensor* tensor : {&tensors.token_embeddings, &tensors.residual, &tensors.mlp_output,
                             &tensors.gathered_rows, &tensors.fp8_mlp_output}) {
    ASSIGN_OR_RETURN(*tensor, device_.AllocateFp32Tensor(num_tokens, kHiddenSize));
  }
  for (Fp32Tensor* tensor : {&tensors.qkv, &tensors.normed_qkv, &tensors.rotated_qkv}) {
    ASSIGN_OR_RETURN(*tensor, device_.AllocateFp32Tensor(num_tokens, weights_.qkv.num_outputs));
  }
  for (GemmInput* tensor : {&tensors.norm_output, &tensors.mlp_input, &tensors.final_norm_output,
                            &tensors.fp8_mlp_input, &tensors.fp8_swiglu_output}) {
    ASSIGN_OR_RETURN(*tensor, device_.AllocateGemmInput(num_tokens, kHiddenSize));
  }
  ASSIGN_OR_RETURN(tensors.attention_output,
                   device_.AllocateGemmInput(num_tokens, weights_.attention_output.num_inputs));
  ASSIGN_OR_RETURN(tensors.swiglu_output,
                   device_.AllocateGemmInput(num_tokens, weights_.down.num_inputs));
  ASSIGN_OR_RETURN(tensors.logits, device_.AllocateFp32Tensor(num_samples, kVocabSize));
  tensors.shard_logits = tensors.logits;
  if (device_.communicator() != nullptr) {
    ASSIGN_OR_RETURN(tensors.shard_logits,
                     device_.AllocateFp32Tensor(num_samples, vocab_range_.length));
  }
  return absl::OkStatus();
}

// An operation that works in place gets a recomputed copy of its input.
void SelfTestModel::RunForward(StepContext& step) {
  constexpr int kLayer = 1;
  Ops& ops = device_.ops();
  const auto& tensors = activations_;
  const int num_rows = step.num_tokens;
  for (const Fp32Tensor tensor : {tensors.token_embeddings, tensors.residual}) {
    ops.EmbedTokens(step, weights_.embeddings, vocab_range_.offset, kEmbeddingScale,
                    tensor.Slice(num_rows));
    if (device_.communicator()) device_.communicator()->AllReduce(step, tensor.Slice(num_rows));
  }
  ops.ApplyRmsNorm(step, tensors.token_embeddings.Slice(num_rows), weights_.norm, kNormEpsilon,
                   tensors.norm_output.Slice(num_rows));
  ops.ApplyLinear(step, tensors.norm_output.Slice(num_rows), weights_.qkv,
                  tensors.qkv.Slice(num_rows), kQkvSite);
  for (const Fp32Tensor qkv : {tensors.normed_qkv, tensors.rotated_qkv}) {
    ops.ApplyLinear(step, tensors.norm_output.Slice(num_rows), weights_.qkv, qkv.Slice(num_rows),
                    kQkvSite);
    ops.AddBias(step, weights_.qkv_bias, qkv.Slice(num_rows));
    ops.ApplyQkNorm(step, qkv.Slice(num_rows), weights_.qk_norm, kNormEpsilon);
  }
  ops.ApplyRopeAndCache(step, tensors.rotated_qkv.Slice(num_rows), kLayer);
  ops.ComputeAttention(step, tensors.rotated_qkv.Slice(num_rows), kLayer,
                       AttentionQueries::kAllTokens, tensors.attention_output.Slice(num_rows));
  ops.ApplyLinearAdd(step, tensors.attention_output.Slice(num_rows), weights_.attention_output,
                     tensors.residual.Slice(num_rows), kOutputSite);
  ops.ApplyRmsNorm(step, tensors.residual.Slice(num_rows), weights_.norm, kNormEpsilon,
                   tensors.mlp_input.Slice(num_rows));
  ops.ApplyLinearSwiGlu(step, tensors.mlp_input.Slice(num_rows), weights_.gate_up,
                        weights_.gate_up_bias, tensors.swiglu_output.Slice(num_rows), kGateUpSite);
  for (const Fp32Tensor tensor : {tensors.mlp_output, tensors.gathered_rows}) {
    ops.ApplyLinear(step, tensors.swiglu_output.Slice(num_rows), weights_.down,
                    tensor.Slice(num_rows));
  }
  ops.GatherRows(step, tensors.gathered_rows.Slice(num_rows));
  if (has_fp8_mlp()) RunFp8Mlp(step);
}

// The first two GEMMs read activations that the preceding operation has quantized, and the last one
// quantizes its own.
void SelfTestModel::RunFp8Mlp(StepContext& step) {
  Ops& ops = device_.ops();
  const GemmInput input = activations_.fp8_mlp_input.Slice(step.num_tokens);
  const GemmInput swiglu_output = activations_.fp8_swiglu_output.Slice(step.num_tokens);
  const Fp32Tensor output = activations_.fp8_mlp_output.Slice(step.num_tokens);
  ops.ApplyRmsNorm(step, activations_.token_embeddings.Slice(step.num_tokens), weights_.norm,
                   kNormEpsilon, input);
  ops.ApplyLinearSwiGlu(step, input, weights_.fp8_gate_up, {}, swiglu_output);
  ops.ApplyLinear(step, swiglu_output, weights_.fp8_down, output);
  ops.ApplyLinearAdd(step, input, weights_.fp8_down, output);
}

absl::Status SelfTestModel::SubmitLogitsStep(const Batch& batch) {
  RETURN_IF_ERROR(
      executor_->SubmitForward(batch, *kv_pool_, [this](StepContext& step) { RunForward(step); }));
  return executor_->SubmitSampling(batch, [this](StepContext& step) {
    const auto& tensors = activations_;
    const int num_rows = step.num_samples;
    device_.ops().ApplyRmsNormToSamples(step, tensors.gathered_rows, 0, weights_.norm, kNormEpsilon,
                                        tensors.final_norm_output.Slice(num_rows));
    device_.ops().ApplyLinear(step, tensors.final_norm_output.Slice(num_rows), weights_.embeddings,
                              tensors.shard_logits.Slice(num_rows));
    if (device_.communicator() == nullptr) return;
    device_.communicator()->AllGather(step, tensors.shard_logits.Slice(num_rows),
                                      tensors.logits.Slice(num_rows));
  });
}

absl::Status SelfTestModel::SubmitSamplingStep(const Batch& batch) {
  RETURN_IF_ERROR(
      executor_->SubmitForward(batch, *kv_pool_, [this](StepContext& step) { RunForward(step); }));
  return executor_->SubmitSampling(batch, [this](StepContext& step) {
    const Fp32Tensor logits = activations_.logits.Slice(step.num_samples);
    // A token outside the table embeds as zeros. The batch has a token for each sample.
    device_.ops().EmbedTokens(step, weights_.embeddings, /*first_token=*/kVocabSize, 1, logits);
    device_.ops().AddBias(step, weights_.fixed_logits, logits);
    device_.ops().SampleTokens(step, logits, 0);
  });
}

absl::Status SelfTestModel::ReadOutputs(const std::string& step_name, const Batch& batch,
                                        SelfTestTrace& trace) {
  absl::Status status;
  const auto read_output = [&](const char* operation_name, auto tensor, size_t num_rows,
                               int num_roundings) {
    absl::StatusOr<std::vector<float>> values = device_.CopyToHost(tensor.Slice(num_rows));
    status.Update(values.status());
    trace.push_back({step_name, operation_name, tensor.num_columns,
                     std::move(values).value_or(std::vector<float>()),
                     ComputeTolerance(num_roundings)});
  };
  const auto& tensors = activations_;
  const size_t num_tokens = batch.tokens.size();
  SampledTokens sampled_tokens;
  sampled_tokens.AssignFromBatch(batch);
  Fp32Tensor rotated_queries = tensors.rotated_qkv;
  rotated_queries.num_columns = tensors.attention_output.num_columns;
  const bool is_sharded = device_.communicator() != nullptr;

  // The rounding counts are cumulative. A GEMM rounds its input, and its weights if quantized.
  // Attention propagates the errors of Q, K and V, and rounds Q, K, V, the probabilities and the
  // output; an int8 key or value has about six times the error variance of bf16. SwiGLU multiplies
  // two values, which doubles the error variance.
  const int num_qkv_roundings = 3;
  const int num_attention_roundings =
      3 * num_qkv_roundings + 5 + (config_.kv_dtype == DType::kInt8 ? 12 : 0);
  const int num_mlp_roundings = 2 * (num_attention_roundings + 4) + 2;
  read_output(is_sharded ? "embedding and all-reduce" : "embedding", tensors.token_embeddings,
              num_tokens, 1);
  read_output("RMSNorm", tensors.norm_output, num_tokens, 2);
  read_output("QKV GEMM", tensors.qkv, num_tokens, num_qkv_roundings);
  read_output("bias and QK norm", tensors.normed_qkv, num_tokens, num_qkv_roundings);
  read_output("RoPE", rotated_queries, num_tokens, num_qkv_roundings);
  read_output("attention over the KV cache", tensors.attention_output, num_tokens,
              num_attention_roundings);
  read_output("output GEMM with residual", tensors.residual, num_tokens,
              num_attention_roundings + 1);
  read_output("SwiGLU GEMM", tensors.swiglu_output, num_tokens, num_mlp_roundings);
  read_output("down GEMM", tensors.mlp_output, num_tokens, num_mlp_roundings + 1);
  read_output("row gather", tensors.gathered_rows, sampled_tokens.indices().size(),
              num_mlp_roundings + 1);
  read_output(is_sharded ? "logits GEMM and all-gather" : "logits GEMM", tensors.logits,
              batch.samples.size(), num_mlp_roundings + 3);
  if (has_fp8_mlp()) {
    // A few outputs dominate a row of SwiGLU, so its error varies more between rows than a GEMM's.
    read_output("FP8 SwiGLU GEMM", tensors.fp8_swiglu_output, num_tokens, 6 * kRoundingsPerFp8);
    read_output("FP8 down GEMM", tensors.fp8_mlp_output, num_tokens, 3 * kRoundingsPerFp8);
  }
  return status;
}

}  // namespace caravan
