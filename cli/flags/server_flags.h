#pragma once

#include <optional>

#include "CLI/CLI.hpp"
#include "base/logging.h"
#include "server/access/security.h"
#include "server/engine/engine_options.h"
#include "server/server_options.h"

namespace caravan {

// The parsed flags of `caravan serve`.
struct ServeFlags {
  EngineOptions engine;
  SecurityOptions security;
  ServerOptions server;  // The command sets `security` and `format_error_message`.
  LogOptions log;
  double shutdown_grace_seconds = 25;
  std::optional<int> parent_pid;
};

// Adds the model, scheduler and KV cache flags, for every command that loads a model.
void AddEngineFlags(CLI::App& app, EngineOptions& options);

// Adds the engine, address, security, quota, timeout and logging flags, and --config. Each
// flag that sets an option also needs an entry in flag_names.cc.
void AddServeFlags(CLI::App& app, ServeFlags& flags);

}  // namespace caravan
