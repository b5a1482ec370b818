#include <memory>

#include "CLI/CLI.hpp"
#include "cli/commands.h"
#include "cli/flags/client_flags.h"
#include "cli/monitor/event_monitor.h"

namespace caravan {

CommandHandler DefineEventsCommand(CLI::App& app) {
  const auto options = std::make_shared<EventMonitorOptions>();
  AddControlConnectionFlags(app, options->address, options->credentials);
  app.add_flag("--json", options->json, "Print each batch of events as a JSON line");
  return [options] { return RunEventMonitor(*options); };
}

}  // namespace caravan
