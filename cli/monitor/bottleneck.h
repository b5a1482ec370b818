#pragma once

#include <string>

#include "caravan/v1/control.pb.h"
#include "cli/monitor/stats_window.h"

namespace caravan {

// Returns the resource that limited the server during the window and the flag that raises the
// limit, as one line without a newline.
std::string DiagnoseBottleneck(const v1::ServerSettings& settings, const WindowSummary& summary);

}  // namespace caravan
