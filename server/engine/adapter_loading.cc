#include "server/engine/adapter_loading.h"

#include <memory>
#include <string>
#include <utility>

#include "base/sha256.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "base/text.h"
#include "model/adapters/adapter_partition.h"
#include "server/engine/engine.h"

namespace caravan {
namespace {

constexpr int kMaxAdapterSourceBytes = 4096;

absl::Status CheckPrintableField(absl::string_view field, const std::string& text, int max_bytes) {
  if (!text.empty() && std::ssize(text) <= max_bytes && EscapeControlCharacters(text) == text) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "an adapter's %s must be 1 to %d bytes of UTF-8 without control characters", field,
      max_bytes);
}

absl::Status ValidateAdapterOption(const AdapterOption& option, const LoadedModel& model) {
  RETURN_IF_ERROR(CheckPrintableField("name", option.name, AdapterRegistry::kMaxNameBytes));
  RETURN_IF_ERROR(CheckPrintableField("source", option.source, kMaxAdapterSourceBytes));
  if (option.name != model.name) return absl::OkStatus();
  return InvalidArgument(R"(an adapter cannot have the model's name, "%s")", option.name);
}

absl::StatusOr<HostAdapter> ReadAdapter(const AdapterOption& option, const LoadedModel& model) {
  const std::string context = absl::StrFormat(R"(adapter "%s")", option.name);
  const absl::StatusOr<std::filesystem::path> directory = ResolveAdapter(option.source);
  RETURN_IF_ERROR(WithContext(context, directory.status()));
  absl::StatusOr<AdapterCheckpoint> checkpoint =
      AdapterCheckpoint::Read(*directory, model.config, model.directory);
  RETURN_IF_ERROR(WithContext(context, checkpoint.status()));
  const int64_t num_bytes =
      CountAdapterBytes(*checkpoint, model.config, model.sharded_model->num_shards());
  return HostAdapter{option, *std::move(checkpoint), num_bytes};
}

// 52 bits plus 1, so that the id is positive and exact in JSON.
int64_t ComputeAdapterId(const std::string& name, const std::string& digest) {
  return std::stoll(ComputeSha256Hex(digest + name).substr(0, 13), nullptr, 16) + 1;
}

}  // namespace

absl::StatusOr<std::vector<HostAdapter>> ReadInitialAdapters(const EngineOptions& options,
                                                             LoadedModel& model) {
  std::vector<HostAdapter> adapters;
  int64_t total_bytes = 0;
  for (const AdapterOption& option : options.adapters) {
    RETURN_IF_ERROR(ValidateAdapterOption(option, model));
    ASSIGN_OR_RETURN(HostAdapter adapter, ReadAdapter(option, model));
    total_bytes += adapter.num_device_bytes;
    adapters.push_back(std::move(adapter));
  }
  const int64_t max_bytes = options.adapter_memory_bytes.value_or(2 * total_bytes);
  if (total_bytes > max_bytes) {
    return InvalidArgument("the adapters need %d MiB, but `adapter_memory_bytes` is %d MiB",
                           total_bytes >> 20, max_bytes >> 20);
  }
  model.adapters = std::make_shared<AdapterRegistry>(max_bytes);
  return adapters;
}

absl::StatusOr<AdapterState> InstallAdapter(const HostAdapter& adapter, const LoadedModel& model) {
  const auto& [name, source] = adapter.option;
  const std::string& digest = adapter.checkpoint.digest();
  ASSIGN_OR_RETURN(const AdapterSlot slot,
                   model.adapters->FindFreeSlot(name, adapter.num_device_bytes));
  RETURN_IF_ERROR(model.sharded_model->LoadAdapter(slot, adapter.checkpoint));
  AdapterState state = {.identity = std::make_shared<AdapterIdentity>(
                            name, digest, ComputeAdapterId(name, digest), slot),
                        .source = source,
                        .max_rank = adapter.checkpoint.max_rank(),
                        .num_bytes = adapter.num_device_bytes};
  model.adapters->AddAdapter(state);
  spdlog::info("Loaded adapter {} from {}: rank {}, {} MiB", name, source, state.max_rank,
               state.num_bytes >> 20);
  return state;
}

absl::Status CheckAdapterLoadable(const AdapterOption& option, const LoadedModel& model) {
  RETURN_IF_ERROR(ValidateAdapterOption(option, model));
  return model.adapters->FindFreeSlot(option.name, /*num_bytes=*/0).status();
}

absl::StatusOr<AdapterState> LoadAdapter(const AdapterOption& option, const LoadedModel& model,
                                         Engine& engine) {
  RETURN_IF_ERROR(CheckAdapterLoadable(option, model));
  ASSIGN_OR_RETURN(const HostAdapter adapter, ReadAdapter(option, model));
  absl::StatusOr<AdapterState> state;
  RETURN_IF_ERROR(engine.PostTaskAndWait([&] {
    state = InstallAdapter(adapter, model);
    return false;
  }));
  return state;
}

absl::Status BeginAdapterUnload(absl::string_view name, const LoadedModel& model, Engine& engine,
                                std::function<void(absl::Status)> on_done) {
  return model.adapters->BeginUnload(
      name, [&model, &engine, on_done = std::move(on_done)](const AdapterIdentity& adapter) {
        const absl::Status status = engine.PostTask([&model, on_done, adapter] {
          const absl::Status unload_status = model.sharded_model->UnloadAdapter(adapter.slot);
          if (unload_status.ok()) {
            model.adapters->RemoveAdapter(adapter.name);
            spdlog::info("Unloaded adapter {}", adapter.name);
          }
          on_done(unload_status);
          return false;
        });
        if (!status.ok()) on_done(status);
      });
}

}  // namespace caravan
