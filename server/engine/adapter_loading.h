#pragma once

// An adapter is read on any thread, and then installed on the thread that runs the model's steps.

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "model/adapters/adapter_checkpoint.h"
#include "server/engine/loaded_model.h"

namespace caravan {

class Engine;

struct HostAdapter {
  AdapterOption option;
  AdapterCheckpoint checkpoint;
  int64_t num_device_bytes;
};

// Reads the adapters of `options`, and creates model.adapters. Requires model.sharded_model.
absl::StatusOr<std::vector<HostAdapter>> ReadInitialAdapters(const EngineOptions& options,
                                                             LoadedModel& model);

// Copies `adapter` to the devices, and makes it available to requests.
absl::StatusOr<AdapterState> InstallAdapter(const HostAdapter& adapter, const LoadedModel& model);

// The checks that need no file, so that a load is refused before any download.
absl::Status CheckAdapterLoadable(const AdapterOption& option, const LoadedModel& model);

// Reads an adapter on this thread, and blocks until the engine thread has installed it.
absl::StatusOr<AdapterState> LoadAdapter(const AdapterOption& option, const LoadedModel& model,
                                         Engine& engine);

// Rejects new requests for the adapter, and frees it after its open ones. Unless this fails, it
// calls `on_done` once, from any thread.
absl::Status BeginAdapterUnload(absl::string_view name, const LoadedModel& model, Engine& engine,
                                std::function<void(absl::Status)> on_done);

}  // namespace caravan
