#include "cli/program.h"

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/logging.h"
#include "cli/command_line.h"
#include "cli/flags/flag_names.h"
#include "cli/support/process_logging.h"
#include "cli/support/serve_signals.h"

namespace caravan {

int RunProgram(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  // This precedes the creation of any thread, and the reading of --config, which may block.
  if (!arguments.empty() && arguments.front() == "serve") InitializeServeSignals();
  // Debian's Abseil enables deadlock detection, which tracks every mutex, including gRPC's, under
  // one global lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  InitializeProcessLogging();

  CommandLineParser parser;
  CommandHandler handler;
  try {
    handler = parser.ParseArguments(arguments);
  } catch (const CLI::ParseError& error) {
    return parser.ReportParseError(error);
  }

  const absl::Status status = handler();
  if (status.ok()) {
    FlushLog();
    return 0;
  }
  std::fflush(nullptr);
  LogExitError(ReplaceOptionNames(status.message()));
  // After a GPU error a collective may never finish, and CUDA's exit handlers could wait for it.
  std::_Exit(status.GetPayload(kPartialFailurePayloadUrl) ? 2 : 1);
}

}  // namespace caravan
