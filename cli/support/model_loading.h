#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/engine/engine_options.h"
#include "server/engine/loaded_model.h"
#include "server/server.h"

namespace caravan {

// Calls LoadModel, and logs the device and the size of the KV pool.
absl::StatusOr<LoadedModel> LoadModelAndLogSummary(const EngineOptions& options);

// Loads the model and serves it on free loopback ports. Afterwards the log has only errors, so that
// it is not interleaved with a client's output.
absl::StatusOr<std::unique_ptr<Server>> StartLoopbackServer(const EngineOptions& options,
                                                            SecurityConfig security = {});

}  // namespace caravan
