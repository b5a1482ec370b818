#include <memory>

#include "base/status.h"
#include "cli/client/demo_client.h"
#include "cli/commands.h"
#include "cli/flags/server_flags.h"
#include "cli/support/model_loading.h"

namespace caravan {
namespace {

absl::Status RunDemoCommand(const EngineOptions& options) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, StartLoopbackServer(options));
  return RunDemoWithMonitoring(server->addresses().client, server->addresses().control);
}

}  // namespace

CommandHandler DefineDemoCommand(CLI::App& app) {
  const auto options = std::make_shared<EngineOptions>();
  AddEngineFlags(app, *options);
  return [options] { return RunDemoCommand(*options); };
}

}  // namespace caravan
