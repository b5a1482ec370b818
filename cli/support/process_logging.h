#pragma once

#include "base/logging.h"

namespace caravan {

// Sends the logs of Caravan, gRPC, Protobuf and Abseil to standard error without blocking, and
// flushes them if the process aborts. Option names in messages are replaced with flags. Call it
// before any file is opened.
void InitializeProcessLogging();

// Changes the level and the format. Call it before other threads log.
void SetProcessLogOptions(LogOptions options);

}  // namespace caravan
