#include <memory>

#include "CLI/CLI.hpp"
#include "cli/commands.h"
#include "cli/flags/client_flags.h"
#include "cli/monitor/stats_monitor.h"

namespace caravan {

CommandHandler DefineStatsCommand(CLI::App& app) {
  const auto options = std::make_shared<StatsMonitorOptions>();
  AddControlConnectionFlags(app, options->address, options->credentials);
  app.add_flag("--json", options->json, "Print each iteration's record as a JSON line");
  app.add_flag("--once", options->once, "Print one screen, or the latest record, and exit");
  return [options] { return RunStatsMonitor(*options); };
}

}  // namespace caravan
