#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <memory>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "cli/commands.h"
#include "cli/flags/flag_names.h"
#include "cli/flags/server_flags.h"
#include "cli/support/file_descriptor_limit.h"
#include "cli/support/model_loading.h"
#include "cli/support/process_logging.h"
#include "cli/support/serve_signals.h"
#include "grpc/grpc.h"
#include "server/heap_trimmer.h"
#include "server/server.h"

namespace caravan {
namespace {

// gRPC returns CANCELLED, which routers do not retry, for an RPC that arrives during its shutdown.
// A drained server therefore keeps rejecting requests with UNAVAILABLE until none has arrived for
// kIdleTimeout, but for at most kLingerTimeout.
constexpr absl::Duration kIdleTimeout = absl::Milliseconds(250);
constexpr absl::Duration kLingerTimeout = absl::Seconds(2);
constexpr absl::Duration kDrainPollInterval = absl::Milliseconds(10);

// For the in-flight step to finish, and for open RPCs to send their status.
constexpr std::chrono::seconds kServerStopTimeout(4);

// Ignores --log-level, because scripts wait for these lines and read the ports from them.
void LogListenAddresses(const ListenAddresses& addresses) {
  const std::shared_ptr<spdlog::logger> logger = spdlog::default_logger()->clone("addresses");
  logger->set_level(spdlog::level::info);
  logger->info("Metrics on {}", addresses.metrics);
  if (!addresses.control.empty()) logger->info("Control port on {}", addresses.control);
  if (!addresses.http.empty()) logger->info("HTTP on {}", addresses.http);
  for (const auto& [label, endpoint] : {std::pair("KV events", addresses.kv_events),
                                        {"KV event replay", addresses.kv_events_replay},
                                        {"KV event snapshots", addresses.kv_events_snapshot}}) {
    if (!endpoint.empty()) logger->info("{} on {}", label, endpoint);
  }
  logger->info("Listening on {}", addresses.client);
}

// Stops admitting requests, and waits up to `grace_period` for the open requests. A second
// shutdown request ends the wait.
void DrainRequests(Server& server, absl::Duration grace_period) {
  server.StopAdmitting();
  spdlog::info("Shutting down; {} open requests have {} to finish", server.CountOpenRequests(),
               absl::FormatDuration(grace_period));
  absl::Time last_busy_time = GetMonotonicTime();
  const absl::Time deadline = last_busy_time + grace_period;
  for (absl::Time now; (now = GetMonotonicTime()) < deadline && !TryConsumeShutdownRequest();) {
    if (server.CountOpenRequests() > 0) {
      last_busy_time = now;
    } else if (now > std::min(server.GetLastRequestTime() + kIdleTimeout,
                              last_busy_time + kLingerTimeout)) {
      return;
    }
    absl::SleepFor(kDrainPollInterval);
  }
  if (const int num_open_requests = server.CountOpenRequests(); num_open_requests > 0) {
    spdlog::warn("Aborting {} open requests", num_open_requests);
  }
}

// Loads the model, serves it until a signal or a failure, and then drains the open requests.
absl::Status RunServeCommand(const ServeFlags& flags) {
  SetProcessLogOptions(flags.log);
  ConfigureAllocator();
  const std::jthread parent_monitor_thread =
      flags.parent_pid ? StartParentMonitorThread(*flags.parent_pid) : std::jthread();
  ServerOptions options = flags.server;
  options.format_error_message = ReplaceOptionNames;
  ASSIGN_OR_RETURN(options.security, LoadSecurityConfig(flags.security, options.listen));
  ASSIGN_OR_RETURN(LoadedModel model, LoadModelAndLogSummary(flags.engine));

  RaiseFileDescriptorLimit();
  // Never released: if a write has blocked, gRPC 1.51's teardown waits up to 10 s for its poller.
  grpc_init();
  EnableGracefulShutdown();
  std::promise<absl::Status> failure_promise;
  std::future<absl::Status> failure_future = failure_promise.get_future();
  const auto has_failed = [&] {
    return failure_future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  const auto on_failure = [&](const absl::Status& status) {
    spdlog::error("{}", std::string(status.message()));
    failure_promise.set_value(status);
    RequestShutdown();
  };
  ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                   Server::Start(std::move(model), std::move(options), on_failure));
  // A reload logs its own result. It reads files, which may block, so it has its own thread.
  std::jthread reload_thread =
      StartSighupThread([&server] { server->ReloadCredentials().IgnoreError(); });
  LogListenAddresses(server->addresses());
  WaitForShutdownRequest();

  DrainRequests(*server, absl::Seconds(flags.shutdown_grace_seconds));
  const std::future<void> stop_future = std::async(std::launch::async, [&] {
    reload_thread.request_stop();
    reload_thread.join();
    server.reset();
  });
  if (stop_future.wait_for(kServerStopTimeout) != std::future_status::ready) {
    spdlog::warn("Exiting without waiting for the in-flight step or reload");
    FlushLog();
    std::_Exit(has_failed() ? 1 : 0);
  }
  return has_failed() ? failure_future.get() : absl::OkStatus();
}

}  // namespace

CommandHandler DefineServeCommand(CLI::App& app) {
  const auto flags = std::make_shared<ServeFlags>();
  AddServeFlags(app, *flags);
  return [flags] { return RunServeCommand(*flags); };
}

}  // namespace caravan
