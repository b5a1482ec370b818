#pragma once

#include <memory>
#include <span>
#include <string>

#include "kernels/self_test/random_weights.h"
#include "kernels/self_test/self_test.h"

namespace caravan {

// One transformer layer with seeded random weights, in which each operation has a separate output
// buffer. Every shard computes the whole layer, but only its partition of the vocabulary.
class SelfTestModel {
 public:
  static constexpr int kVocabSize = 4504;  // A row of logits spans several thread blocks.
  static constexpr int kTokensPerBlock = 32;
  static constexpr int kNumBlocks = 144;  // Followed by one host block.
  static constexpr int kWindowSize = 288;
  static constexpr BatchLimits kLimits = {
      .max_num_tokens = 288, .max_num_sequences = 128, .max_num_samples = 16, .max_seq_len = 320};

  // If `is_reference`, the weights are dequantized to the device's 16-bit format.
  SelfTestModel(const SelfTestConfig& config, Device& device, Shard shard, bool is_reference);

  // `fixed_logits` is [kVocabSize]. If the config has adapters, they are in slots 0 and 1.
  absl::Status LoadModel(std::span<const float> fixed_logits);

  // The sampling phase computes the model's logits, and samples nothing.
  absl::Status SubmitLogitsStep(const Batch& batch);
  // The sampling phase samples from `fixed_logits`, which are the same on every device.
  absl::Status SubmitSamplingStep(const Batch& batch);
  absl::StatusOr<std::span<const SampleResult>> WaitForResults() {
    return executor_->WaitForResults();
  }

  // Appends the outputs of the last step, a logits step of `batch`, in the order of the operations.
  absl::Status ReadOutputs(const std::string& step_name, const Batch& batch, SelfTestTrace& trace);

 private:
  // A separate MLP may round its activations to FP8, so that the other tolerances remain small.
  bool has_fp8_mlp() const { return config_.weight_dtype == DType::kFp8; }

  absl::StatusOr<Matrix> LoadMatrix(const RandomMatrixConfig& config,
                                    MatrixKind kind = MatrixKind::kLinear);
  absl::Status LoadWeights(std::span<const float> fixed_logits);
  absl::Status LoadAdapter(AdapterSlot slot, int rank);
  absl::Status AllocateActivations();
  void RunForward(StepContext& step);
  void RunFp8Mlp(StepContext& step);

  const SelfTestConfig config_;
  const bool is_reference_;
  const ModelShape shape_;
  Device& device_;
  const Range vocab_range_;
  std::unique_ptr<KvPool> kv_pool_;
  std::unique_ptr<StepExecutor> executor_;

  struct {
    Matrix embeddings, qkv, attention_output, gate_up, down, fp8_gate_up, fp8_down;
    Vector norm, qkv_bias, qk_norm, fixed_logits;
    GatedBias gate_up_bias;
  } weights_{};

  struct {
    Fp32Tensor token_embeddings, qkv, normed_qkv, rotated_qkv, residual, mlp_output, gathered_rows;
    Fp32Tensor shard_logits, logits, fp8_mlp_output;
    GemmInput norm_output, attention_output, mlp_input, swiglu_output, final_norm_output;
    GemmInput fp8_mlp_input, fp8_swiglu_output;
  } activations_{};
};

}  // namespace caravan
