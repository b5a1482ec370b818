#pragma once

#include <functional>
#include <thread>

#include "absl/time/time.h"
#include "server/engine/engine.h"

namespace caravan {

// Calls `on_hang` once, from its own thread, if the engine has work and completes no iteration for
// `timeout`.
class Watchdog {
 public:
  Watchdog(const Engine& engine, absl::Duration timeout, std::function<void()> on_hang);

 private:
  std::jthread thread_;
};

}  // namespace caravan
