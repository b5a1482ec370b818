#pragma once

// Protocol-neutral validation. An error is a MemoryReserver's, FAILED_PRECONDITION for `messages`
// without a usable chat template, NOT_FOUND for an adapter that is not loaded, or else
// INVALID_ARGUMENT with the field and its limit.

#include "absl/status/statusor.h"
#include "scheduler/request_params.h"
#include "server/engine/generation_request.h"
#include "server/engine/loaded_model.h"
#include "server/engine/prompt_validator.h"
#include "server/limits.h"

namespace caravan {

// Validates `request`, renders and tokenizes its text, and applies the defaults. A `max_tokens` of
// 0 becomes 1, because the engine samples at least one token.
absl::StatusOr<RequestParams> ValidateRequest(const GenerationRequest& request,
                                              const LoadedModel& model,
                                              const MemoryReserver& reserve_memory = nullptr);

// Fills each unset field of `sampling` from `defaults`. The temperature is otherwise 1.
void ApplySamplingDefaults(const SamplingDefaults& defaults, GenerationRequest::Sampling& sampling);

}  // namespace caravan
