#include "server/engine/loaded_model.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/model_directory.h"
#include "server/chat/chat_renderer.h"
#include "server/engine/adapter_loading.h"
#include "server/engine/device_selection.h"
#include "server/engine/draft_checkpoint.h"
#include "server/engine/external_tiers.h"
#include "server/engine/kv_fingerprint.h"
#include "server/engine/memory_plan.h"
#include "server/engine/vocabulary.h"

namespace caravan {
namespace {

absl::Status ValidateEngineOptions(const EngineOptions& options, bool is_gpu) {
  if (is_gpu && options.deterministic && options.tensor_parallel_size > 2) {
    return InvalidArgument(
        "`deterministic` needs a `tensor_parallel_size` of 1 or 2, since NCCL's reduction order "
        "among %d GPUs depends on the batch",
        options.tensor_parallel_size);
  }
  if (options.draft_model.empty() &&
      (!options.draft_revision.empty() || options.draft_weight_dtype)) {
    return InvalidArgument("`draft_revision` and `draft_weight_dtype` need `draft_model`");
  }
  if (!options.draft_model.empty() && !options.enable_speculation) {
    return InvalidArgument("`draft_model` is set, but `enable_speculation` is off");
  }
  if (options.tokens_per_block % 16 != 0) {
    return InvalidArgument("`tokens_per_block` is %d, but must be a multiple of 16",
                           options.tokens_per_block);
  }
  return ValidateExternalTierOptions(options);
}

// Returns the smaller of max_attention_window and the model's largest window. A window that no
// sequence can exceed is dropped, because it would only cost memory.
std::optional<int> ResolveSlidingWindow(const EngineOptions& options, const LoadedModel& model) {
  const int window = std::min(options.max_attention_window.value_or(model.max_seq_len),
                              model.config.GetMaxWindowSize());
  return window < model.max_seq_len ? std::optional(window) : std::nullopt;
}

// Returns the position at which a token's attention takes as long as its GEMMs. Attention has 4
// FLOPs per position and query element, against 2 per weight, and runs at about 0.6 of their rate.
int ComputeAttentionBreakevenPosition(const ModelConfig& config) {
  return std::max(
      1, static_cast<int>(0.6 * config.CountLayerParameters() / (2 * config.GetQuerySize())));
}

RopeLengthRule ResolveRopeLengthRule(const LoadedModel& model) {
  const RopeConfig& rope = model.config.rope;
  if (model.max_seq_len <= rope.original_length) return {};
  return {.original_length = rope.original_length,
          .recompute_on_crossing = rope.dynamic_factor == 0};
}

// int4 halves the bytes of int8, but its arithmetic is faster too.
int EstimateMemoryBoundTokens(const ShardedModel& model, const WeightPlan& plan) {
  return model.device_properties().max_memory_bound_tokens / (plan.dtype == DType::kBf16 ? 1 : 2);
}

// Leaves the block counts at 0.
SchedulerOptions ResolveSchedulerOptions(const EngineOptions& options,
                                         const DeviceDefaults& defaults, const LoadedModel& model) {
  const int max_num_tokens = options.max_num_tokens.value_or(
      std::max(defaults.max_num_tokens, options.max_batch_size.value_or(0)));
  const int max_batch_size = options.max_batch_size.value_or(defaults.max_batch_size);
  // Drafts must not move a step to a GEMM algorithm with other results.
  const int max_speculative_batch_tokens =
      std::min(128, model.sharded_model->device_properties().max_invariant_tokens);
  return {
      .policy = options.scheduler_policy,
      // Each scheduled sequence computes at least one token.
      .max_batch_size = std::min(max_batch_size, max_num_tokens),
      .max_num_tokens = max_num_tokens,
      .prefill_limit = {.max_tokens = options.max_prompt_chunk.value_or(defaults.max_prompt_chunk),
                        .attention_breakeven_position =
                            ComputeAttentionBreakevenPosition(model.config)},
      .max_speculative_batch_tokens = options.enable_speculation ? max_speculative_batch_tokens : 0,
      .memory_bound_tokens = EstimateMemoryBoundTokens(*model.sharded_model, model.weight_plan),
      .rope_length_rule = ResolveRopeLengthRule(model),
      .cache = {.tokens_per_block = options.tokens_per_block,
                .enable_block_reuse = !options.disable_block_reuse,
                .sliding_window = ResolveSlidingWindow(options, model)},
      .event_buffer_blocks = options.event_buffer_size};
}

// Also sizes the host tier, which the device reserves when the model is loaded.
absl::StatusOr<ModelOptions> ResolveModelOptions(const EngineOptions& options, int num_threads,
                                                 const std::optional<DraftCheckpoint>& draft,
                                                 LoadedModel& model) {
  SchedulerOptions& scheduler = model.scheduler_options;
  ModelOptions model_options = {
      .limits = {.max_num_tokens = scheduler.max_num_tokens,
                 .max_num_sequences = scheduler.max_batch_size,
                 .max_num_samples = scheduler.max_num_samples(),
                 .max_seq_len = model.max_seq_len},
      .kv = {.tokens_per_block = options.tokens_per_block, .dtype = options.kv_cache_dtype},
      .weight_dtype = model.weight_plan.dtype,
      .num_load_threads = std::max(1, num_threads / options.tensor_parallel_size),
      .weight_plan = model.weight_plan,
      .enables_adapters = model.adapters->max_bytes() > 0};
  if (scheduler.cache.sliding_window)
    model_options.kv.window_size = *scheduler.cache.sliding_window;
  model.kv_block_bytes = model.sharded_model->GetKvBlockBytes(model_options);
  if (draft) {
    model.kv_block_bytes += model.sharded_model->GetDraftKvBlockBytes(
        draft->config, draft->MakeModelOptions(model_options));
  }
  ASSIGN_OR_RETURN(scheduler.cache.num_host_blocks,
                   ComputeHostBlockCount(options.host_cache_bytes, model.kv_block_bytes));
  model_options.kv.num_host_blocks = scheduler.cache.num_host_blocks;
  return model_options;
}

absl::Status RunGpuSelfTest(const ModelOptions& options, ShardedModel& model) {
  const absl::Time start_time = GetMonotonicTime();
  const absl::StatusOr<double> max_error = model.RunSelfTest(options);
  RETURN_IF_ERROR(WithContext("the GPU self-test failed", max_error.status()));
  spdlog::info("GPU self-test passed in {:.1f} s; the largest error is {:.0f}% of its tolerance",
               absl::ToDoubleSeconds(GetMonotonicTime() - start_time), 100 * *max_error);
  return absl::OkStatus();
}

absl::Status LoadConfigAndTokenizer(const EngineOptions& options, LoadedModel& model) {
  ASSIGN_OR_RETURN(model.directory, ResolveModel(options.model, options.revision));
  RETURN_IF_ERROR(CheckModelDirectory(model.directory));
  ASSIGN_OR_RETURN(model.config, LoadModelConfig(model.directory));
  model.max_seq_len = options.max_seq_len.value_or(model.config.context_length);
  if (model.max_seq_len > model.config.context_length) {
    return InvalidArgument("`max_seq_len` is %d, but the model's context is %d tokens",
                           model.max_seq_len, model.config.context_length);
  }
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(model.directory));
  model.vocabulary = BuildVocabularyIndex(*model.tokenizer, model.config.vocab_size);
  if (const std::optional<TokenId> token = model.tokenizer->eos_token_id()) {
    model.config.AddEosToken(*token);
  }
  return absl::OkStatus();
}

absl::Status LoadChatTemplate(const EngineOptions& options, LoadedModel& model) {
  absl::StatusOr<std::unique_ptr<ChatTemplate>> chat_template =
      ChatTemplate::Load(*model.tokenizer, options.chat_template);
  RETURN_IF_ERROR(WithContext("`chat_template`", chat_template.status()));
  const bool has_source = !(*chat_template)->GetSource().empty();
  if (const absl::Status status = (*chat_template)->GetStatus(); !status.ok()) {
    // A base model has no template, which needs no warning.
    spdlog::log(has_source ? spdlog::level::warn : spdlog::level::info,
                "Requests with messages will fail: {}", std::string(status.message()));
  } else if (const absl::Status tools_status = (*chat_template)->GetStatus(/*has_tools=*/true);
             !tools_status.ok()) {
    spdlog::warn("Requests with tools will fail: {}", std::string(tools_status.message()));
  }
  model.chat_renderer = std::make_shared<ChatRenderer>(*std::move(chat_template), *model.tokenizer);
  return absl::OkStatus();
}

absl::Status LoadWeights(std::unique_ptr<Checkpoint> checkpoint, const ModelOptions& options,
                         bool is_gpu, ShardedModel& model) {
  if (is_gpu) RETURN_IF_ERROR(RunGpuSelfTest(options, model));
  RETURN_IF_ERROR(model.LoadDecoders(*checkpoint, options));
  RETURN_IF_ERROR(checkpoint->CheckFilesUnmodified());
  return checkpoint->CheckAllTensorsUsed();
}

absl::Status LoadDraftWeights(DraftCheckpoint draft, const ModelOptions& target_options,
                              LoadedModel& model) {
  ShardedModel& sharded_model = *model.sharded_model;
  const ModelOptions options = draft.MakeModelOptions(target_options);
  RETURN_IF_ERROR(CheckWeightsFit(
      draft.weight_plan.num_bytes * sharded_model.CountDraftReplicas(draft.config), sharded_model));
  RETURN_IF_ERROR(sharded_model.LoadDraftDecoders(draft.config, *draft.checkpoint, options));
  RETURN_IF_ERROR(draft.checkpoint->CheckFilesUnmodified());
  RETURN_IF_ERROR(draft.checkpoint->CheckAllTensorsUsed());
  model.draft_weight_plan = draft.weight_plan;
  model.scheduler_options.draft_model = {
      .run_step = std::bind_front(&ShardedModel::RunDraftStep, model.sharded_model),
      .vocab_size = draft.config.vocab_size,
      .target_vocab_size = model.config.vocab_size,
      .max_seq_len = options.limits.max_seq_len,
      .memory_bound_tokens = EstimateMemoryBoundTokens(sharded_model, draft.weight_plan)};
  return absl::OkStatus();
}

absl::Status WarmUpModel(ShardedModel& model) {
  const absl::Time start_time = GetMonotonicTime();
  const absl::StatusOr<std::string> summary = model.WarmUp();
  RETURN_IF_ERROR(WithContext("the warm-up failed", summary.status()));
  if (!summary->empty()) {
    spdlog::info("Warm-up took {:.1f} s: {}",
                 absl::ToDoubleSeconds(GetMonotonicTime() - start_time), *summary);
  }
  return absl::OkStatus();
}

absl::StatusOr<int> ComputeKvPoolBlockCount(const EngineOptions& options,
                                            const DeviceDefaults& defaults,
                                            const LoadedModel& model) {
  ASSIGN_OR_RETURN(const int64_t available_bytes, model.sharded_model->GetAvailableBytes());
  const int64_t reserved_bytes = model.adapters->GetFreeBytes();
  if (reserved_bytes > available_bytes) {
    return InvalidArgument(
        "`adapter_memory_bytes` reserves %d MiB for later adapters, but only %d MiB are available",
        reserved_bytes >> 20, available_bytes >> 20);
  }
  return ComputeDeviceBlockCount(options, defaults.kv_cache_memory_fraction, model.kv_block_bytes,
                                 available_bytes - reserved_bytes);
}

}  // namespace

absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options) {
  ASSIGN_OR_RETURN(const DeviceSelection device, SelectDevice(options));
  RETURN_IF_ERROR(ValidateEngineOptions(options, device.is_gpu));

  LoadedModel model = {
      .name = options.served_model_name.empty() ? options.model : options.served_model_name,
      .kv_cache_dtype = options.kv_cache_dtype};
  RETURN_IF_ERROR(LoadConfigAndTokenizer(options, model));
  RETURN_IF_ERROR(LoadChatTemplate(options, model));
  std::optional<DraftCheckpoint> draft;
  model.draft_name = options.draft_model;
  if (!options.draft_model.empty()) {
    ASSIGN_OR_RETURN(draft, DraftCheckpoint::Open(options, *model.tokenizer, device.is_gpu));
  }
  ASSIGN_OR_RETURN(model.sharded_model,
                   ShardedModel::Open(device.devices, options.tensor_parallel_size, model.config));
  model.runner = model.sharded_model;
  ASSIGN_OR_RETURN(std::vector<HostAdapter> adapters, ReadInitialAdapters(options, model));
  ASSIGN_OR_RETURN(std::unique_ptr<Checkpoint> checkpoint, Checkpoint::Open(model.directory));
  ASSIGN_OR_RETURN(model.weight_plan, PlanWeights(model.config, *checkpoint, options.weight_dtype));
  RETURN_IF_ERROR(CheckWeightsFit(model.weight_plan.num_bytes, *model.sharded_model));

  model.scheduler_options = ResolveSchedulerOptions(options, device.defaults, model);
  ASSIGN_OR_RETURN(const ModelOptions model_options,
                   ResolveModelOptions(options, device.num_threads, draft, model));
  ShardedModel& sharded_model = *model.sharded_model;
  const std::string weights_digest =
      UsesExternalTiers(options) ? ComputeWeightsDigest(*checkpoint, device.num_threads) : "";
  RETURN_IF_ERROR(LoadWeights(std::move(checkpoint), model_options, device.is_gpu, sharded_model));

  if (draft) {
    RETURN_IF_ERROR(
        WithContext("`draft_model`", LoadDraftWeights(*std::move(draft), model_options, model)));
  }

  for (const HostAdapter& adapter : adapters)
    RETURN_IF_ERROR(InstallAdapter(adapter, model).status());
  adapters.clear();

  // The warm-up only reduces the available memory, so a pool that cannot fit is rejected first.
  RETURN_IF_ERROR(ComputeKvPoolBlockCount(options, device.defaults, model).status());
  RETURN_IF_ERROR(WarmUpModel(sharded_model));
  int& num_blocks = model.scheduler_options.cache.num_device_blocks;
  ASSIGN_OR_RETURN(num_blocks, ComputeKvPoolBlockCount(options, device.defaults, model));
  RETURN_IF_ERROR(sharded_model.AllocateKvCache(num_blocks));
  if (UsesExternalTiers(options)) {
    RETURN_IF_ERROR(OpenExternalTiers(options, model_options, weights_digest, model));
  }
  return model;
}

}  // namespace caravan
