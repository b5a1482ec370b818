#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "scheduler/scheduler_output.h"
#include "server/engine/output_processor.h"

namespace caravan {

// Runs an OutputProcessor on its own thread, so that detokenization and the output callbacks
// overlap with the next step. Thread-safe.
class OutputThread {
 public:
  // Bounds the queue's memory and the number of steps that can run after a stop string.
  static constexpr int kMaxQueuedOutputs = 16;

  // `on_feedback` is called on the output thread, before the corresponding output callbacks.
  explicit OutputThread(std::function<void(OutputFeedback)> on_feedback);
  ~OutputThread() { Stop(); }

  // Call before the request appears in any SchedulerOutput.
  void AddRequest(std::unique_ptr<RequestOutputBuilder> builder);

  // Blocks while kMaxQueuedOutputs are queued.
  void EnqueueOutput(SchedulerOutput output);

  // Returns after every queued output has been delivered. Call it from one thread only.
  void Stop();

 private:
  void RunLoop();

  const std::function<void(OutputFeedback)> on_feedback_;
  OutputProcessor processor_;  // Accessed only by thread_.

  std::mutex mutex_;  // Guards the members from here to is_stopping_.
  std::condition_variable output_available_;
  std::condition_variable capacity_available_;
  std::vector<std::unique_ptr<RequestOutputBuilder>> new_builders_;
  std::deque<SchedulerOutput> output_queue_;
  bool is_stopping_ = false;

  std::thread thread_;
};

}  // namespace caravan
