#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/engine/engine_options.h"
#include "server/engine/loaded_model.h"

namespace caravan {

// True if blocks leave or enter the process.
bool UsesExternalTiers(const EngineOptions& options);

absl::Status ValidateExternalTierOptions(const EngineOptions& options);

// Computes the fingerprint, and creates the BlockDirectory and the disk tier. The KV pool must be
// allocated and unused. The server adds the peers' tiers, because it has their credentials.
absl::Status OpenExternalTiers(const EngineOptions& options, const ModelOptions& model_options,
                               absl::string_view weights_digest, LoadedModel& model);

}  // namespace caravan
