#pragma once

#include <sys/types.h>

#include <functional>
#include <thread>

namespace caravan {

// The signal handling of `caravan serve`.

// Ignores SIGPIPE, keeps SIGHUP pending for StartSighupThread, and makes SIGINT and SIGTERM exit
// with status 0. Call it before any thread is created, because threads inherit the signal mask.
void InitializeServeSignals();

// From this call on, SIGINT and SIGTERM call RequestShutdown instead of exiting.
void EnableGracefulShutdown();

// Shutdown requests are counted. RequestShutdown is async-signal-safe, and WaitForShutdownRequest
// and TryConsumeShutdownRequest each consume one request.
void RequestShutdown();
void WaitForShutdownRequest();
bool TryConsumeShutdownRequest();

// Returns a thread that calls `on_sighup` after each SIGHUP, including one that is already pending.
std::jthread StartSighupThread(std::function<void()> on_sighup);

// Returns a thread that shuts the server down, without a grace period, as soon as `parent_pid` is
// not the parent of this process.
std::jthread StartParentMonitorThread(pid_t parent_pid);

}  // namespace caravan
