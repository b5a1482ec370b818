#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/access/memory_budget.h"
#include "server/engine/engine.h"
#include "server/engine/loaded_model.h"
#include "server/http/http_listener.h"
#include "server/metrics/recorder.h"

namespace caravan {

// Serves /metrics over HTTP, on its own thread. A scrape copies the latest iteration stats and
// reads atomics, so it never waits for the engine thread.
class MetricsPort {
 public:
  // The arguments must outlive the port.
  MetricsPort(const LoadedModel& model, const Engine& engine, const MetricsRecorder& recorder,
              const MemoryBudget& memory_budget);

  // Returns the bound address.
  absl::StatusOr<std::string> Listen(const std::string& address) {
    return listener_.Listen(address);
  }

 private:
  HttpResponse HandleRequest(const HttpRequest& request) const;

  const LoadedModel& model_;
  const Engine& engine_;
  const MetricsRecorder& recorder_;
  const MemoryBudget& memory_budget_;
  HttpListener listener_;
};

}  // namespace caravan
