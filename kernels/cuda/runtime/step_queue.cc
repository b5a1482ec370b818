#include "kernels/cuda/runtime/step_queue.h"

#include <algorithm>
#include <functional>

#include "base/numbers.h"

namespace caravan::cuda {
namespace {

// The byte offset of each array of a step. The header comes first.
struct StepOffsets {
  StepOffsets(size_t num_tokens, size_t num_tasks, size_t num_samples, size_t num_blocks)
      : query_tokens(tokens + num_tokens * sizeof(StepToken)),
        sampled_token_indices(query_tokens + num_tokens * sizeof(QueryToken)),
        tasks(sampled_token_indices + num_tokens * sizeof(int)),
        requests(tasks + num_tasks * sizeof(AttentionTask)),
        gathered_rows(requests + num_samples * sizeof(SamplingRequest)),
        block_tables(gathered_rows + num_samples * sizeof(int)),
        total_bytes(block_tables + num_blocks * sizeof(BlockId)) {}

  size_t tokens = sizeof(StepHeader);
  size_t query_tokens;
  size_t sampled_token_indices;
  size_t tasks;
  size_t requests;
  size_t gathered_rows;
  size_t block_tables;
  size_t total_bytes;
};

template <typename T>
T* GetArray(std::byte* base, size_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

template <typename T>
absl::StatusOr<const T*> CopyToPinnedBuffer(const std::vector<T>& values, PinnedBuffer& buffer) {
  RETURN_IF_ERROR(buffer.Reserve(values.size() * sizeof(T)));
  std::ranges::copy(values, buffer.data<T>());
  return buffer.data<T>();
}

}  // namespace

absl::Status StepQueue::AllocateBuffers(const ModelShape& shape, int max_tasks,
                                        DeviceArena& arena) {
  const BatchLimits& limits = shape.limits;
  const size_t blocks_per_table = CeilDiv(limits.max_seq_len, shape.kv.tokens_per_block);
  max_num_samples_ = limits.max_num_samples;
  capacity_bytes_ = StepOffsets(limits.max_num_tokens, max_tasks, max_num_samples_,
                                limits.max_num_sequences * blocks_per_table)
                        .total_bytes;
  ASSIGN_OR_RETURN(device_buffer_, arena.Allocate<std::byte>(capacity_bytes_));
  for (Slot& slot : slots_) {
    RETURN_IF_ERROR(slot.metadata.Reserve(capacity_bytes_));
    RETURN_IF_ERROR(slot.sample_adjustments.Reserve(max_num_samples_ * sizeof(SampleAdjustments)));
    RETURN_IF_ERROR(slot.results.Reserve(max_num_samples_ * sizeof(SampleResult)));
    ASSIGN_OR_RETURN(slot.end_event, CreateEvent());
  }
  return absl::OkStatus();
}

DeviceStep StepQueue::GetDeviceStep(int num_padded_tokens) const {
  const StepOffsets offsets(num_padded_tokens, 0, 0, 0);
  return {.header = GetArray<StepHeader>(device_buffer_, 0),
          .tokens = GetArray<StepToken>(device_buffer_, offsets.tokens),
          .query_tokens = GetArray<QueryToken>(device_buffer_, offsets.query_tokens),
          .sampled_token_indices = GetArray<int>(device_buffer_, offsets.sampled_token_indices),
          .tasks = GetArray<AttentionTask>(device_buffer_, offsets.tasks)};
}

absl::Status StepQueue::BeginStep(const Batch& batch, const AttentionPlan& plan,
                                  const SampledTokens& sampled_tokens, int num_padded_tokens,
                                  std::byte* kv_pool) {
  const size_t num_tasks = plan.decode_tasks.size() + plan.prefill_tasks.size();
  const StepOffsets offsets(num_padded_tokens, num_tasks, batch.samples.size(),
                            batch.block_tables.size());
  if (offsets.total_bytes > capacity_bytes_ || batch.samples.size() > max_num_samples_) {
    return absl::InternalError(absl::StrFormat(
        "batch metadata needs %d bytes (num_tokens=%d, num_samples=%d, num_tasks=%d), but "
        "capacity_bytes is %d and max_num_samples is %d",
        offsets.total_bytes, num_padded_tokens, batch.samples.size(), num_tasks, capacity_bytes_,
        max_num_samples_));
  }
  if (num_submitted_steps_ - num_popped_steps_ == kMaxStepsInFlight) {
    return absl::InternalError(
        absl::StrFormat("too many steps: max_steps_in_flight is %d", kMaxStepsInFlight));
  }
  Slot& slot = slots_[num_submitted_steps_ % kMaxStepsInFlight];
  slot.num_samples = batch.samples.size();

  auto* const host_buffer = slot.metadata.data<std::byte>();
  const std::vector<int>& sampled_token_indices = sampled_tokens.indices();
  StepHeader header = {.kv_pool = kv_pool,
                       .block_tables = GetArray<BlockId>(device_buffer_, offsets.block_tables),
                       .num_decode_tasks = static_cast<int>(plan.decode_tasks.size()),
                       .num_prefill_tasks = static_cast<int>(plan.prefill_tasks.size()),
                       .num_sampled_tokens = static_cast<int>(sampled_token_indices.size())};
  for (const int token_index : sampled_token_indices) {
    if (token_index != header.first_moved_row) break;
    ++header.first_moved_row;
  }
  *GetArray<StepHeader>(host_buffer, 0) = header;
  auto* const tokens = GetArray<StepToken>(host_buffer, offsets.tokens);
  std::fill_n(tokens, num_padded_tokens, StepToken{});
  for (const BatchSequence& sequence : batch.sequences) {
    const int end_index = sequence.first_token_index + sequence.num_tokens;
    for (int i = sequence.first_token_index; i < end_index; ++i) {
      tokens[i] = {batch.tokens[i], batch.positions[i], batch.slot_mapping[i],
                   sequence.rope_length};
    }
  }
  std::ranges::copy(plan.query_tokens, GetArray<QueryToken>(host_buffer, offsets.query_tokens));
  std::ranges::copy(sampled_token_indices,
                    GetArray<int>(host_buffer, offsets.sampled_token_indices));
  auto* const tasks = GetArray<AttentionTask>(host_buffer, offsets.tasks);
  std::ranges::copy(plan.prefill_tasks, std::ranges::copy(plan.decode_tasks, tasks).out);
  std::ranges::copy(batch.samples, GetArray<SamplingRequest>(host_buffer, offsets.requests));
  std::ranges::transform(batch.samples, GetArray<int>(host_buffer, offsets.gathered_rows),
                         std::bind_front(&SampledTokens::FindGatheredRow, &sampled_tokens));
  std::ranges::copy(batch.block_tables, GetArray<BlockId>(host_buffer, offsets.block_tables));

  sample_arrays_ = {.gathered_rows = GetArray<int>(device_buffer_, offsets.gathered_rows),
                    .requests = GetArray<SamplingRequest>(device_buffer_, offsets.requests),
                    .results = slot.results.data<SampleResult>()};
  return CheckCuda(cudaMemcpyAsync(device_buffer_, host_buffer, offsets.total_bytes,
                                   cudaMemcpyHostToDevice, stream_),
                   "transferring a batch");
}

absl::StatusOr<StepQueue::SampleArrays> StepQueue::UploadAdjustments(const Batch& batch) {
  if (batch.adjustments.empty() && batch.token_bitmasks.empty()) return sample_arrays_;
  Slot& slot = slots_[num_submitted_steps_ % kMaxStepsInFlight];
  ASSIGN_OR_RETURN(sample_arrays_.adjustments,
                   CopyToPinnedBuffer(batch.adjustments, slot.adjustments));
  ASSIGN_OR_RETURN(sample_arrays_.token_bitmasks,
                   CopyToPinnedBuffer(batch.token_bitmasks, slot.token_bitmasks));
  auto* const sample_adjustments = slot.sample_adjustments.data<SampleAdjustments>();
  std::ranges::transform(batch.samples, sample_adjustments, &SamplingRequest::adjustments);
  sample_arrays_.sample_adjustments = sample_adjustments;
  return sample_arrays_;
}

absl::Status StepQueue::EndStep() {
  return CheckCuda(
      cudaEventRecord(slots_[num_submitted_steps_++ % kMaxStepsInFlight].end_event.get(), stream_),
      "ending a step");
}

absl::StatusOr<StepQueue::SubmittedStep> StepQueue::PopOldestStep() {
  if (num_popped_steps_ == num_submitted_steps_) return absl::InternalError("no step is in flight");
  const Slot& slot = slots_[num_popped_steps_++ % kMaxStepsInFlight];
  return SubmittedStep{slot.end_event.get(), {slot.results.data<SampleResult>(), slot.num_samples}};
}

}  // namespace caravan::cuda
