#include "cli/support/model_loading.h"

#include <utility>

#include "base/spdlog.h"
#include "base/status.h"
#include "cli/flags/flag_names.h"
#include "cli/support/process_logging.h"

namespace caravan {

absl::StatusOr<LoadedModel> LoadModelAndLogSummary(const EngineOptions& options) {
  ASSIGN_OR_RETURN(LoadedModel model, LoadModel(options));
  const KvCacheOptions& cache = model.scheduler_options.cache;
  spdlog::info("Loaded {} on {}", model.name, model.sharded_model->GetDescription());
  spdlog::info("Using {}", model.weight_plan.description);
  if (!model.draft_name.empty()) {
    spdlog::info("Drafting with {}, in {}", model.draft_name, model.draft_weight_plan.description);
  }
  spdlog::info("KV pool: {} blocks of {} tokens ({} MiB); at most {} tokens in a sequence",
               cache.num_device_blocks, cache.tokens_per_block,
               cache.num_device_blocks * model.kv_block_bytes >> 20, model.GetEffectiveMaxSeqLen());
  return model;
}

absl::StatusOr<std::unique_ptr<Server>> StartLoopbackServer(const EngineOptions& options,
                                                            SecurityConfig security) {
  ASSIGN_OR_RETURN(LoadedModel model, LoadModelAndLogSummary(options));
  SetProcessLogOptions({.level = LogLevel::kError});
  FlushLog();
  return Server::Start(std::move(model), {.listen = GetEphemeralLoopbackAddresses(),
                                          .security = std::move(security),
                                          .format_error_message = ReplaceOptionNames});
}

}  // namespace caravan
