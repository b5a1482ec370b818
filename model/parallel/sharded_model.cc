#include "model/parallel/sharded_model.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/self_test/self_test.h"

namespace caravan {
namespace {

absl::Status ValidateShardCount(int num_shards, const DeviceSet& devices,
                                const ModelConfig& config) {
  std::vector<int> valid_shard_counts;
  for (int shard_count = 1; shard_count <= std::min(devices.max_shards, config.num_heads);
       ++shard_count) {
    if (ModelPartition::IsValidShardCount(config, shard_count))
      valid_shard_counts.push_back(shard_count);
  }
  if (std::ranges::contains(valid_shard_counts, num_shards)) return absl::OkStatus();
  return InvalidArgument(
      "`tensor_parallel_size` is %d, but the valid sizes are %s: the model has %d heads and %d "
      "KV heads, and the machine has %s",
      num_shards, absl::StrJoin(valid_shard_counts, ", "), config.num_heads, config.num_kv_heads,
      devices.description);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShardedModel>> ShardedModel::Open(const DeviceSet& devices,
                                                                 int num_shards,
                                                                 const ModelConfig& config) {
  RETURN_IF_ERROR(ValidateShardCount(num_shards, devices, config));
  ASSIGN_OR_RETURN(DeviceFactory device_factory, devices.connect_shards(num_shards));
  std::unique_ptr<ShardedModel> model(
      new ShardedModel(std::move(device_factory), num_shards, config));
  RETURN_IF_ERROR(model->threads_.RunOnAllShards([&](int shard_index) -> absl::Status {
    ASSIGN_OR_RETURN(model->state_->shards[shard_index].device,
                     model->device_factory_(shard_index));
    return absl::OkStatus();
  }));
  return model;
}

ShardedModel::ShardedModel(DeviceFactory device_factory, int num_shards, ModelConfig config)
    : device_factory_(std::move(device_factory)),
      config_(std::move(config)),
      state_(std::make_shared<SharedState>(std::vector<ShardState>(num_shards))),
      threads_(num_shards) {}

// Once a shard has failed, the other shards' devices may block indefinitely, and so would their
// destructors. RunOnAllShards is then a no-op, and the abandoned task retains the devices.
ShardedModel::~ShardedModel() {
  threads_
      .RunOnAllShards([&](int shard_index) {
        state_->shards[shard_index].draft_decoder.reset();
        state_->shards[shard_index].decoder.reset();
        state_->shards[shard_index].device.reset();
        return absl::OkStatus();
      })
      .IgnoreError();
}

std::string ShardedModel::GetDescription() const {
  const std::string& description = state_->shards.front().device->properties().description;
  return num_shards() == 1 ? description
                           : absl::StrCat(num_shards(), " shards, the first on ", description);
}

// Each device reports the pinned bytes of the whole process.
DeviceMemory ShardedModel::GetMemoryUsage() const {
  DeviceMemory total_usage;
  for (const ShardState& shard : state_->shards) {
    const DeviceMemory memory = shard.device->GetMemoryUsage();
    total_usage = {total_usage.gpu_bytes + memory.gpu_bytes, memory.pinned_bytes};
  }
  return total_usage;
}

// All shards allocate the same amount, so the minimum applies to each.
absl::StatusOr<int64_t> ShardedModel::GetAvailableBytes() {
  std::vector<int64_t> available_bytes(num_shards());
  RETURN_IF_ERROR(threads_.RunOnAllShards([&](int shard_index) -> absl::Status {
    ASSIGN_OR_RETURN(available_bytes[shard_index],
                     state_->shards[shard_index].device->GetAvailableBytes());
    return absl::OkStatus();
  }));
  return std::ranges::min(available_bytes) * num_shards();
}

int64_t ShardedModel::GetKvBlockBytes(const ModelOptions& options) const {
  const ModelShape shape = MakeModelShape(config_, options, {0, num_shards()});
  return state_->shards.front().device->GetKvBlockBytes(shape) * num_shards();
}

int64_t ShardedModel::GetDraftKvBlockBytes(const ModelConfig& config,
                                           const ModelOptions& options) const {
  const ModelShape shape = MakeModelShape(config, options, GetDraftShard(config, 0));
  return state_->shards.front().device->GetKvBlockBytes(shape) * num_shards();
}

int ShardedModel::CountDraftReplicas(const ModelConfig& config) const {
  return ModelPartition::IsValidShardCount(config, num_shards()) ? 1 : num_shards();
}

Shard ShardedModel::GetDraftShard(const ModelConfig& config, int shard_index) const {
  return CountDraftReplicas(config) > 1 ? Shard{} : Shard{shard_index, num_shards()};
}

absl::StatusOr<double> ShardedModel::RunSelfTest(const ModelOptions& options) {
  const SelfTestConfig config = {
      .head_size = config_.head_size,
      .group_size = MakeModelShape(config_, options, {0, num_shards()}).group_size(),
      .weight_dtype = options.weight_dtype,
      .kv_dtype = options.kv.dtype,
      .num_rope_pairs = config_.rope.num_pairs(),
      .has_adapters = options.enables_adapters};
  const auto traces = std::make_shared<std::vector<SelfTestTrace>>(num_shards());
  RETURN_IF_ERROR(threads_.RunUntilError([config, traces, device_factory = device_factory_,
                                          state = state_](int shard_index) -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, device_factory(shard_index));
    ASSIGN_OR_RETURN(
        (*traces)[shard_index],
        RunSelfTestSteps(config, *device, {shard_index, static_cast<int>(state->shards.size())}));
    return absl::OkStatus();
  }));

  ASSIGN_OR_RETURN(const SelfTestTrace expected_trace, ComputeSelfTestReference(config));
  double max_error_ratio = 0;
  for (int shard_index = 0; shard_index < num_shards(); ++shard_index) {
    const absl::StatusOr<double> error_ratio =
        CompareSelfTestTraces((*traces)[shard_index], expected_trace);
    RETURN_IF_ERROR(WithContext(absl::StrCat("GPU ", shard_index), error_ratio.status()));
    max_error_ratio = std::max(max_error_ratio, *error_ratio);
  }
  return max_error_ratio;
}

absl::Status ShardedModel::LoadDecoders(const Checkpoint& checkpoint, const ModelOptions& options) {
  shard_block_bytes_ = GetKvBlockBytes(options) / num_shards();
  return threads_.RunOnAllShards([&](int shard_index) -> absl::Status {
    ShardState& shard = state_->shards[shard_index];
    ASSIGN_OR_RETURN(shard.decoder, LlamaDecoder::Load(config_, checkpoint, options, *shard.device,
                                                       {shard_index, num_shards()}));
    return absl::OkStatus();
  });
}

absl::Status ShardedModel::LoadDraftDecoders(const ModelConfig& config,
                                             const Checkpoint& checkpoint,
                                             const ModelOptions& options) {
  return threads_.RunOnAllShards([&](int shard_index) -> absl::Status {
    ShardState& shard = state_->shards[shard_index];
    ASSIGN_OR_RETURN(shard.draft_decoder,
                     LlamaDecoder::Load(config, checkpoint, options, *shard.device,
                                        GetDraftShard(config, shard_index)));
    return absl::OkStatus();
  });
}

// The target is last, so that its graphs have the final GEMM algorithm of a shape that both have.
absl::StatusOr<std::string> ShardedModel::WarmUp() {
  const auto summaries = std::make_shared<std::vector<std::string>>(num_shards());
  RETURN_IF_ERROR(
      threads_.RunUntilError([summaries, state = state_](int shard_index) -> absl::Status {
        const ShardState& shard = state->shards[shard_index];
        if (shard.draft_decoder != nullptr) RETURN_IF_ERROR(shard.draft_decoder->WarmUp().status());
        ASSIGN_OR_RETURN((*summaries)[shard_index], shard.decoder->WarmUp());
        return absl::OkStatus();
      }));
  return summaries->front();
}

absl::Status ShardedModel::AllocateKvCache(int num_blocks) {
  return threads_.RunOnAllShards([&](int shard_index) -> absl::Status {
    const ShardState& shard = state_->shards[shard_index];
    if (shard.draft_decoder != nullptr) {
      RETURN_IF_ERROR(shard.draft_decoder->AllocateKvCache(num_blocks));
    }
    return shard.decoder->AllocateKvCache(num_blocks);
  });
}

absl::Status ShardedModel::ReadBlock(BlockId block, char* bytes) {
  for (const ShardState& shard : state_->shards) {
    RETURN_IF_ERROR(shard.decoder->kv_pool().ReadBlock(block, bytes));
    bytes += shard_block_bytes_;
  }
  return absl::OkStatus();
}

absl::Status ShardedModel::WriteBlock(BlockId block, const char* bytes) {
  for (const ShardState& shard : state_->shards) {
    RETURN_IF_ERROR(shard.decoder->kv_pool().WriteBlock(block, bytes));
    bytes += shard_block_bytes_;
  }
  return absl::OkStatus();
}

absl::Status ShardedModel::CopyBlocks(std::span<const BlockCopy> copies) {
  return threads_.RunOnAllShards(
      [&](int shard_index) { return state_->shards[shard_index].decoder->CopyBlocks(copies); });
}

absl::Status ShardedModel::LoadAdapter(AdapterSlot slot, const AdapterCheckpoint& adapter) {
  absl::Status status = threads_.RunOnAllShards([&](int shard_index) {
    return state_->shards[shard_index].decoder->LoadAdapter(slot, adapter);
  });
  if (!status.ok()) status.Update(UnloadAdapter(slot));
  return status;
}

absl::Status ShardedModel::UnloadAdapter(AdapterSlot slot) {
  return threads_.RunOnAllShards(
      [&](int shard_index) { return state_->shards[shard_index].decoder->UnloadAdapter(slot); });
}

int ShardedModel::max_steps_in_flight() const {
  return state_->shards.front().decoder->max_steps_in_flight();
}

// A single shard needs no copy of the batch, here or in SubmitSampling.
absl::Status ShardedModel::SubmitForward(const Batch& batch) {
  if (num_shards() == 1) return state_->shards.front().decoder->SubmitForward(batch);
  state_->batch = batch;
  return threads_.RunUntilError([state = state_](int shard_index) {
    return state->shards[shard_index].decoder->SubmitForward(state->batch);
  });
}

absl::Status ShardedModel::SubmitSampling(const Batch& batch) {
  if (num_shards() == 1) return state_->shards.front().decoder->SubmitSampling(batch);
  state_->batch.samples = batch.samples;
  state_->batch.adjustments = batch.adjustments;
  state_->batch.token_bitmasks = batch.token_bitmasks;
  return threads_.RunUntilError([state = state_](int shard_index) {
    return state->shards[shard_index].decoder->SubmitSampling(state->batch);
  });
}

absl::StatusOr<std::span<const SampleResult>> ShardedModel::WaitForResults() {
  RETURN_IF_ERROR(threads_.RunUntilError([state = state_](int shard_index) -> absl::Status {
    ASSIGN_OR_RETURN(state->shards[shard_index].results,
                     state->shards[shard_index].decoder->WaitForResults());
    return absl::OkStatus();
  }));
  return state_->shards.front().results;
}

absl::StatusOr<std::span<const SampleResult>> ShardedModel::RunDraftStep(const Batch& batch) {
  state_->batch = batch;
  RETURN_IF_ERROR(threads_.RunUntilError([state = state_](int shard_index) -> absl::Status {
    ShardState& shard = state->shards[shard_index];
    RETURN_IF_ERROR(shard.draft_decoder->SubmitForward(state->batch));
    RETURN_IF_ERROR(shard.draft_decoder->SubmitSampling(state->batch));
    ASSIGN_OR_RETURN(shard.results, shard.draft_decoder->WaitForResults());
    return absl::OkStatus();
  }));
  return state_->shards.front().results;
}

}  // namespace caravan
