#include "kernels/cuda/executor.h"

#include <algorithm>

#include "base/clock.h"
#include "kernels/cuda/gemm/autotuner.h"
#include "kernels/cuda/kv_pool.h"

namespace caravan::cuda {
namespace {

// Above kMaxGraphTokens, kernel launch overhead overlaps the previous step's execution.
constexpr int kMaxGraphTokens = 1024;

// A graph's grids are fixed, and its attention blocks loop over the tasks.
constexpr int kGraphBlocksPerMultiprocessor = 4;

// Excludes the measurement in progress at the deadline, for which 500 ms are reserved.
constexpr absl::Duration kAutotuneTimeLimit = absl::Milliseconds(2500);

int CountLogitRows(const ModelShape& shape) {
  return std::min(shape.limits.max_num_samples, kMaxLogitRows);
}

// Every table entry is block 0. Its slots are written several times, and no result is used.
Batch MakeWarmUpBatch(const ModelShape& shape, int num_tokens) {
  const BatchLimits& limits = shape.limits;
  const int tokens_per_block = shape.kv.tokens_per_block;
  const int sequence_length = CeilDiv(num_tokens, limits.max_num_sequences);
  Batch batch;
  batch.block_tables.resize(CeilDiv(sequence_length, tokens_per_block));
  for (int i = 0; i < num_tokens; ++i) {
    const int position = i % sequence_length;
    if (position == 0) batch.sequences.push_back({i, std::min(sequence_length, num_tokens - i)});
    batch.tokens.push_back(Mix64(i) % shape.vocab_size);
    batch.positions.push_back(position);
    batch.slot_mapping.push_back(position % tokens_per_block);
  }
  // The first sample needs every sampling pass.
  batch.adjustments = {{.token = 0}};
  batch.samples = {{.adjustments = {.request_range = {0, 1}}, .temperature = 1, .top_k = 1}};
  for (int i = 1; i < std::min(num_tokens, CountLogitRows(shape)); ++i) {
    batch.samples.push_back({.token_index = i});
  }
  return batch;
}

}  // namespace

CudaExecutor::CudaExecutor(const DeviceResources& device, const ModelShape& shape)
    : device_(device),
      shape_(shape),
      planner_(shape, device.num_multiprocessors),
      queue_(device.stream),
      graphs_(device.stream),
      adapters_(device.stream, device.uploader, device.adapter_bytes) {
  context_.shape = &shape_;
  context_.workspace = &workspace_;
}

// Steps in flight still use the queue's pinned memory.
CudaExecutor::~CudaExecutor() { static_cast<void>(cudaStreamSynchronize(device_.stream)); }

absl::Status CudaExecutor::InitializeWorkspace() {
  DeviceArena& arena = device_.arena;
  RETURN_IF_ERROR(
      CheckCuda(PrepareAttention(shape_.head_size, shape_.kv.dtype == DType::kInt8),
                absl::StrCat("loading the attention kernels for head_size ", shape_.head_size)));
  RETURN_IF_ERROR(queue_.AllocateBuffers(shape_, planner_.max_tasks(), arena));
  if (shape_.adapters.num_matrices > 0) RETURN_IF_ERROR(adapters_.AllocateBuffers(shape_, arena));

  RETURN_IF_ERROR(AllocateRopeBuffers());
  ASSIGN_OR_RETURN(
      workspace_.split_kv.partials,
      arena.Allocate<float>(static_cast<size_t>(planner_.max_partials()) * shape_.num_heads *
                            GetPartialFloatCount(shape_.head_size)));
  ASSIGN_OR_RETURN(
      workspace_.split_kv.arrival_counts,
      arena.AllocateZeros<int>(shape_.limits.max_num_tokens * shape_.num_kv_heads, device_.stream));

  const int num_logit_rows = CountLogitRows(shape_);
  ASSIGN_OR_RETURN(workspace_.sampled_tokens,
                   arena.Allocate<TokenId>(shape_.limits.max_num_samples));
  ASSIGN_OR_RETURN(workspace_.sampling_row_workspaces,
                   arena.AllocateZeros<SamplingRowWorkspace>(num_logit_rows, device_.stream));
  ASSIGN_OR_RETURN(workspace_.sampling_segments,
                   arena.Allocate<SegmentSums>(num_logit_rows *
                                               CeilDiv(shape_.vocab_size, kVocabSegmentTokens)));
  ASSIGN_OR_RETURN(workspace_.adjusted_logits,
                   arena.Allocate<float>(std::min(num_logit_rows, kMaxAdjustedRows) *
                                         GetAdjustedRowStride(shape_.vocab_size)));
  if (device_.communicator != nullptr) {
    ASSIGN_OR_RETURN(workspace_.all_gather_staging,
                     arena.Allocate<float>(
                         device_.communicator->GetStagingSize(num_logit_rows, shape_.vocab_size)));
  }
  return absl::OkStatus();
}

absl::Status CudaExecutor::AllocateRopeBuffers() {
  const RopeConfig& config = shape_.rope;
  std::vector<float> frequencies = config.frequencies;
  frequencies.append_range(config.long_frequencies);
  ASSIGN_OR_RETURN(float* const device_frequencies,
                   device_.arena.Allocate<float>(frequencies.size()));
  RETURN_IF_ERROR(
      device_.uploader.UploadTensor(TensorView::FromSpan(frequencies), device_frequencies));
  workspace_.rope = RopeView::FromConfig(config);
  workspace_.rope.frequencies = device_frequencies;
  workspace_.rope.long_frequencies = device_frequencies + config.num_pairs();
  ASSIGN_OR_RETURN(workspace_.rope_table,
                   device_.arena.Allocate<float>(static_cast<size_t>(shape_.limits.max_num_tokens) *
                                                 2 * config.num_pairs()));
  return absl::OkStatus();
}

absl::StatusOr<std::string> CudaExecutor::WarmUp(Phase forward, Phase sampling) {
  DeviceArena pool_arena;
  CudaKvPool pool(device_.stream, pool_arena, MakeKvLayer(shape_, 0).block_bytes);
  RETURN_IF_ERROR(SynchronizeShards(pool.AllocateDeviceTier(1)));

  const int max_num_tokens = shape_.limits.max_num_tokens;
  std::vector<GemmArgs> gemm_trace;
  context_.gemm_trace = &gemm_trace;
  const absl::Status status = RunWarmUpStep(max_num_tokens, pool, forward, sampling);
  context_.gemm_trace = nullptr;
  RETURN_IF_ERROR(status);
  std::string summary = absl::StrFormat("ran a step of %d tokens", max_num_tokens);

  const absl::Time start_time = GetMonotonicTime();
  const absl::StatusOr<AutotuneSummary> autotune_summary =
      AutotuneGemms(device_.stream, gemm_trace, kAutotuneTimeLimit, device_.dispatcher);
  RETURN_IF_ERROR(SynchronizeShards(autotune_summary.status()));
  absl::StrAppendFormat(&summary, ", tuned %d of %d GEMM cases in %.1f s (%d skinny)",
                        autotune_summary->num_measured_cases, autotune_summary->num_cases,
                        absl::ToDoubleSeconds(GetMonotonicTime() - start_time),
                        autotune_summary->num_skinny_cases);
  if (device_.uses_graphs) {
    ASSIGN_OR_RETURN(const int num_graphs, CaptureGraphs(forward));
    absl::StrAppendFormat(&summary, ", captured %d graphs", num_graphs);
  }
  RETURN_IF_ERROR(RunWarmUpStep(1, pool, forward, sampling));
  return summary;
}

absl::Status CudaExecutor::RunWarmUpStep(int num_tokens, KvPool& pool, Phase forward,
                                         Phase sampling) {
  const Batch batch = MakeWarmUpBatch(shape_, num_tokens);
  RETURN_IF_ERROR(SubmitForward(batch, pool, forward));
  RETURN_IF_ERROR(SubmitSampling(batch, sampling));
  return WaitForResults().status();
}

// Captures the graphs for every decode batch size. A step with more tokens than sequences is
// captured at its second use.
absl::StatusOr<int> CudaExecutor::CaptureGraphs(Phase forward) {
  const int max_num_tokens = std::min({std::max(kSkinnyGemmRows, shape_.limits.max_num_sequences),
                                       shape_.limits.max_num_tokens, kMaxGraphTokens});
  int num_graphs = 0;
  for (int num_tokens = 1; num_tokens <= max_num_tokens;
       num_tokens = PadToGraphSize(num_tokens) + 1) {
    for (const bool has_prefill_tasks : {false, true}) {
      const GraphCache::Key key = {PadToGraphSize(num_tokens), has_prefill_tasks};
      PrepareGraphContext(key);
      RETURN_IF_ERROR(SynchronizeShards(graphs_.AddGraph(key, [&] { return RunPhase(forward); })));
      ++num_graphs;
    }
  }
  return num_graphs;
}

absl::Status CudaExecutor::CopyBlocks(std::span<const BlockCopy> copies, KvPool& pool) {
  RETURN_IF_ERROR(static_cast<CudaKvPool&>(pool).CopyBlocks(copies));
  return CheckCuda(cudaStreamSynchronize(device_.stream), "copying blocks");
}

absl::Status CudaExecutor::SubmitForward(const Batch& batch, KvPool& pool, Phase forward) {
  const int num_tokens = std::ssize(batch.tokens);
  const AttentionPlan& plan = planner_.BuildPlan(batch);
  sampled_tokens_.AssignFromBatch(batch);
  const bool has_adapters = shape_.adapters.num_matrices > 0 && HasAdapters(batch);
  context_.adapters = has_adapters ? &adapters_ : nullptr;

  // A graph runs the last layer for every token, which would be wasted on long prefill chunks.
  const GraphCache::Key key = {PadToGraphSize(num_tokens), !plan.prefill_tasks.empty(),
                               has_adapters};
  const bool uses_graph = device_.uses_graphs && key.num_tokens <= kMaxGraphTokens &&
                          num_tokens <= std::max<int>(kSkinnyGemmRows, 2 * batch.sequences.size());
  if (uses_graph) {
    PrepareGraphContext(key);
  } else {
    context_.num_tokens = num_tokens;
    context_.num_sampled_tokens = std::ssize(sampled_tokens_.indices());
    context_.device_step = queue_.GetDeviceStep(num_tokens);
    context_.num_prefill_tasks = std::ssize(plan.prefill_tasks);
    context_.num_decode_tasks = std::ssize(plan.decode_tasks);
  }

  auto& cuda_pool = static_cast<CudaKvPool&>(pool);
  const absl::Status begin_status =
      queue_.BeginStep(batch, plan, sampled_tokens_, context_.num_tokens, cuda_pool.data());
  if (device_.communicator != nullptr) RETURN_IF_ERROR(device_.communicator->Barrier(begin_status));
  RETURN_IF_ERROR(begin_status);
  if (has_adapters) RETURN_IF_ERROR(adapters_.BeginStep(batch, sampled_tokens_.indices()));
  context_.status.Update(cuda_pool.CopyBlocks(batch.copies));
  context_.RecordError(ComputeRopeTable(device_.stream, context_.device_step, num_tokens,
                                        workspace_.rope, workspace_.rope_table),
                       "ComputeRopeTable");
  const auto launch_forward = [&] { return RunPhase(forward); };
  return SynchronizeShards(
      uses_graph ? graphs_.LaunchStep(key, launch_forward, [&] { return SynchronizeShards(); })
                 : launch_forward());
}

absl::Status CudaExecutor::SubmitSampling(const Batch& batch, Phase sampling) {
  const absl::StatusOr<StepQueue::SampleArrays> arrays = queue_.UploadAdjustments(batch);
  RETURN_IF_ERROR(SynchronizeShards(arrays.status()));
  context_.num_samples = std::ssize(batch.samples);
  context_.requests = batch.samples;
  context_.sample_arrays = *arrays;
  RETURN_IF_ERROR(SynchronizeShards(RunPhase(sampling)));
  return queue_.EndStep();
}

absl::StatusOr<std::span<const SampleResult>> CudaExecutor::WaitForResults() {
  ASSIGN_OR_RETURN(const StepQueue::SubmittedStep step, queue_.PopOldestStep());
  RETURN_IF_ERROR(device_.communicator != nullptr
                      ? device_.communicator->WaitForEvent(step.end_event)
                      : CheckCuda(cudaEventSynchronize(step.end_event), "running a step"));
  return step.results;
}

int CudaExecutor::PadToGraphSize(int num_tokens) const {
  return std::min(PadTokenCount(num_tokens), shape_.limits.max_num_tokens);
}

void CudaExecutor::PrepareGraphContext(GraphCache::Key key) {
  const int num_tasks =
      CeilDiv(kGraphBlocksPerMultiprocessor * device_.num_multiprocessors, shape_.num_kv_heads);
  context_.num_tokens = context_.num_sampled_tokens = key.num_tokens;
  context_.device_step = queue_.GetDeviceStep(key.num_tokens);
  context_.num_prefill_tasks = key.has_prefill_tasks ? num_tasks : 0;
  context_.num_decode_tasks = key.num_tokens + num_tasks;
}

absl::Status CudaExecutor::RunPhase(Phase phase) {
  context_.fp8_source = {};
  phase(context_);
  return context_.status;
}

absl::Status CudaExecutor::SynchronizeShards(const absl::Status& status) {
  context_.status.Update(status);
  if (device_.communicator != nullptr) {
    context_.status.Update(device_.communicator->Barrier(context_.status));
  }
  return context_.status;
}

}  // namespace caravan::cuda
