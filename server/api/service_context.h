#pragma once

#include "server/engine/engine.h"
#include "server/engine/loaded_model.h"
#include "server/grpc/call_notifier.h"

namespace caravan {

// The dependencies of every service. They outlive the services and their calls.
struct ServiceContext {
  const LoadedModel& model;
  Engine& engine;

  // Both notifiers are also signaled after the engine stops, so that subscriptions end with its
  // status.
  CallNotifier& stats_notifier;
  CallNotifier& kv_event_notifier;
};

}  // namespace caravan
