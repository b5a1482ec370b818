#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/engine/loaded_model.h"

namespace caravan {

// Returns the default of QuotaLimits::max_total_open_bytes: half of the host memory that `model`
// and its KV pool leave available under the machine's, the cgroup's and the address-space limit.
// Call it before the model runs a step and before the server starts its threads.
absl::StatusOr<int64_t> ComputeDefaultTotalOpenBytes(const LoadedModel& model);

}  // namespace caravan
