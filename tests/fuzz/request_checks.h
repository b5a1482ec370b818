#pragma once

#include "absl/status/statusor.h"
#include "scheduler/request_params.h"
#include "server/engine/loaded_model.h"

namespace caravan {

// A model that can validate requests, including chats with tools and reasoning.
LoadedModel MakeModelWithoutWeights();

// Aborts unless the result is a client's error or satisfies every precondition of the engine.
void CheckRequestParams(const absl::StatusOr<RequestParams>& params_or_status,
                        const LoadedModel& model);

}  // namespace caravan
