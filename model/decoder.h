#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "model/adapters/adapter_partition.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"
#include "model/runner.h"
#include "model/weights.h"

namespace caravan {

struct ModelOptions {
  BatchLimits limits;
  KvCacheConfig kv;
  DType weight_dtype = DType::kBf16;
  int num_load_threads = 1;  // For each shard.
  // From PlanWeights, with `weight_dtype`. If it is unset, each shard plans for that type.
  std::optional<WeightPlan> weight_plan;
  bool enables_adapters = false;
};

ModelShape MakeModelShape(const ModelConfig& config, const ModelOptions& options, Shard shard);

// The forward pass of the Llama family on any device, with its own weights, KV pool and executor.
// Under tensor parallelism, the shards run in lockstep, each on its partition of the weights.
class LlamaDecoder final : public Runner {
 public:
  // `device` must outlive the decoder.
  static absl::StatusOr<std::unique_ptr<LlamaDecoder>> Load(const ModelConfig& config,
                                                            const Checkpoint& checkpoint,
                                                            const ModelOptions& options,
                                                            Device& device, Shard shard = {});

  // See StepExecutor::WarmUp. Optional; must be called before the KV pool is sized.
  absl::StatusOr<std::string> WarmUp();
  // Must be called once, before the first step.
  absl::Status AllocateKvCache(int num_blocks) { return kv_pool_->AllocateDeviceTier(num_blocks); }

  KvPool& kv_pool() { return *kv_pool_; }
  // See StepExecutor.
  absl::Status CopyBlocks(std::span<const BlockCopy> copies) {
    return executor_->CopyBlocks(copies, *kv_pool_);
  }

  // See StepExecutor. Both require ModelOptions::enables_adapters.
  absl::Status LoadAdapter(AdapterSlot slot, const AdapterCheckpoint& adapter) {
    return executor_->LoadAdapter(slot, PartitionAdapter(adapter, config_, shard_));
  }
  absl::Status UnloadAdapter(AdapterSlot slot) { return executor_->UnloadAdapter(slot); }

  int max_steps_in_flight() const override { return device_.properties().max_steps_in_flight; }
  absl::Status SubmitForward(const Batch& batch) override;
  absl::Status SubmitSampling(const Batch& batch) override;
  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override {
    return executor_->WaitForResults();
  }

 private:
  LlamaDecoder(ModelConfig config, Device& device, Shard shard);

  absl::Status AllocateActivations(const BatchLimits& limits);

  void RunForward(StepContext& step);
  void RunAttention(StepContext& step, int layer_index, AttentionQueries queries);
  void AddToResidual(StepContext& step, GemmInput input, const Matrix& weights,
                     const std::optional<Vector>& bias, AdapterSite site);
  void RunSampling(StepContext& step);

  const ModelConfig config_;
  Device& device_;
  Ops& ops_;
  Communicator* const communicator_;
  const Shard shard_;
  const ModelPartition partition_;
  // residual_ is the model's residual stream divided by residual_scale, so that the outputs of
  // attention and of the MLP are added unscaled. This epsilon makes its RMSNorm equal the model's.
  const float residual_epsilon_;
  Weights weights_{};
  std::unique_ptr<KvPool> kv_pool_;
  std::unique_ptr<StepExecutor> executor_;

  // The heads and the intermediate size are this shard's.
  Fp32Tensor residual_{};         // [tokens][hidden_size]
  GemmInput norm_output_{};       // [tokens][hidden_size]
  Fp32Tensor qkv_{};              // [tokens][(num_heads + 2 * num_kv_heads) * head_size]
  GemmInput attention_output_{};  // [tokens][num_heads * head_size]
  GemmInput swiglu_output_{};     // [tokens][intermediate_size]
  Fp32Tensor logits_{};           // [max_logit_rows][vocab_size]
  Fp32Tensor shard_logits_{};     // This shard's columns of logits_, or its alias with one shard.
};

}  // namespace caravan
