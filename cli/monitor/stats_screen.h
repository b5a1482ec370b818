#pragma once

#include <string>

#include "absl/time/time.h"
#include "caravan/v1/control.pb.h"
#include "cli/monitor/stats_window.h"

namespace caravan {

// Returns the text of one `caravan stats` screen. `now` is on the server's clock.
std::string FormatStatsScreen(const v1::ServerSettings& settings, const StatsWindow& window,
                              absl::Time now);

}  // namespace caravan
