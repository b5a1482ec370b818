#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "model/decoder.h"
#include "model/parallel/shard_threads.h"

namespace caravan {

// A model on one device, or split across several with tensor parallelism. Every shard runs every
// batch with the same block tables, and samples the same tokens. Sizes in bytes are those of all
// shards together.
class ShardedModel final : public Runner {
 public:
  // Rejects a `num_shards` that is invalid for the model or the devices, and lists the valid
  // values.
  static absl::StatusOr<std::unique_ptr<ShardedModel>> Open(const DeviceSet& devices,
                                                            int num_shards,
                                                            const ModelConfig& config);
  ~ShardedModel() override;

  int num_shards() const { return static_cast<int>(state_->shards.size()); }

  // See Device and DeviceProperties.
  std::string GetDescription() const;
  DeviceMemory GetMemoryUsage() const;
  const DeviceProperties& device_properties() const {
    return state_->shards.front().device->properties();
  }
  absl::StatusOr<int64_t> GetAvailableBytes();
  int64_t GetKvBlockBytes(const ModelOptions& options) const;

  int64_t GetDraftKvBlockBytes(const ModelConfig& config, const ModelOptions& options) const;

  // A draft model that the shards cannot divide is replicated on each. Returns the number of
  // copies.
  int CountDraftReplicas(const ModelConfig& config) const;

  // Compares each shard's device with the CPU, and returns the largest error as a fraction of its
  // tolerance. See kernels/self_test/self_test.h.
  absl::StatusOr<double> RunSelfTest(const ModelOptions& options);

  // Call these once, in this order. WarmUp is optional, and returns the first shard's summary.
  absl::Status LoadDecoders(const Checkpoint& checkpoint, const ModelOptions& options);
  absl::Status LoadDraftDecoders(const ModelConfig& config, const Checkpoint& checkpoint,
                                 const ModelOptions& options);  // Optional.
  absl::StatusOr<std::string> WarmUp();
  absl::Status AllocateKvCache(int num_blocks);

  // See KvPool and StepExecutor. A block's bytes are those of each shard in turn, without the draft
  // model's.
  absl::Status ReadBlock(BlockId block, char* bytes);
  absl::Status WriteBlock(BlockId block, const char* bytes);
  absl::Status CopyBlocks(std::span<const BlockCopy> copies);

  // See LlamaDecoder. A failed load leaves `slot` empty on every shard.
  absl::Status LoadAdapter(AdapterSlot slot, const AdapterCheckpoint& adapter);
  absl::Status UnloadAdapter(AdapterSlot slot);

  int max_steps_in_flight() const override;
  absl::Status SubmitForward(const Batch& batch) override;
  absl::Status SubmitSampling(const Batch& batch) override;
  absl::StatusOr<std::span<const SampleResult>> WaitForResults() override;

  // Runs a whole step of the draft model. No other step may be in flight.
  absl::StatusOr<std::span<const SampleResult>> RunDraftStep(const Batch& batch);

 private:
  struct ShardState {
    std::unique_ptr<Device> device;
    std::unique_ptr<LlamaDecoder> decoder;
    std::unique_ptr<LlamaDecoder> draft_decoder;  // May be null.
    std::span<const SampleResult> results;
  };

  // The state used by the shards' threads, which may outlive this object after an error.
  struct SharedState {
    std::vector<ShardState> shards;
    Batch batch;
  };

  ShardedModel(DeviceFactory device_factory, int num_shards, ModelConfig config);

  Shard GetDraftShard(const ModelConfig& config, int shard_index) const;

  const DeviceFactory device_factory_;
  const ModelConfig config_;
  std::shared_ptr<SharedState> state_;
  ShardThreads threads_;
  int64_t shard_block_bytes_ = 0;
};

}  // namespace caravan
