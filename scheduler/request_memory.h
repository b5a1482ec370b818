#pragma once

// The host memory that the scheduler allocates for a request, from its submission to its end. Block
// tables and n-gram indexes are excluded: only running sequences have them, so SchedulerOptions
// bounds their total.

#include <cstdint>

#include "base/ids.h"
#include "scheduler/request_params.h"

namespace caravan {

// A bound on the bytes before any token is generated: `params`, and each sequence's state.
int64_t CountInitialRequestBytes(const RequestParams& params);

// A bound on the additional bytes for each token that any of the request's sequences generates.
int64_t CountBytesPerOutputToken(const RequestParams& params);

}  // namespace caravan
