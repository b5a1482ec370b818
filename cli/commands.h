#pragma once

#include <functional>

#include "absl/status/status.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace caravan {

// Runs a command. Call it only after the command line has been parsed.
using CommandHandler = std::function<absl::Status()>;

// The default of --max-tokens for `generate` and `batch`.
inline constexpr int kDefaultCommandMaxTokens = 256;

// A handler that returns an error exits with status 1, unless the error has this payload. It then
// exits with status 2: the command ran to completion, but some of its requests failed.
inline constexpr char kPartialFailurePayloadUrl[] = "caravan/partial_failure";

// Each function adds its command's flags to `app`. The returned handler owns the parsed values, and
// must not outlive `app`.
CommandHandler DefineServeCommand(CLI::App& app);
CommandHandler DefineGenerateCommand(CLI::App& app);
CommandHandler DefineChatCommand(CLI::App& app);
CommandHandler DefineBatchCommand(CLI::App& app);
CommandHandler DefineStatsCommand(CLI::App& app);
CommandHandler DefineEventsCommand(CLI::App& app);
CommandHandler DefineBenchCommand(CLI::App& app);
CommandHandler DefineDemoCommand(CLI::App& app);
CommandHandler DefineRandomModelCommand(CLI::App& app);

}  // namespace caravan
