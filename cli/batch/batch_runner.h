#pragma once

#include "absl/status/status.h"
#include "cli/batch/input_file.h"
#include "cli/batch/output_file.h"
#include "cli/batch/request_line.h"
#include "server/engine/loaded_model.h"

namespace caravan {

// Runs the remaining lines of `input` concurrently, and appends their results to `output` in input
// order. An invalid or failed request is logged and gets an error result. An I/O error or a device
// failure ends the run, and the affected lines get no result.
absl::Status RunBatchRequests(const LoadedModel& model, const PlainPromptDefaults& defaults,
                              BatchInputFile& input, BatchOutputFile& output);

}  // namespace caravan
