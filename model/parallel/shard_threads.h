#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace caravan {

// A thread for each shard, since shards wait for each other within a step and each is bound to its
// device. A single shard uses the caller's thread. Not thread-safe.
class ShardThreads {
 public:
  using Task = std::function<absl::Status(int shard_index)>;

  explicit ShardThreads(int num_shards);
  ~ShardThreads();

  // Runs `task` on all shards concurrently, and returns the first error.
  absl::Status RunOnAllShards(Task task);

  // Like RunOnAllShards, for a task with collectives, in which the other shards may hang after an
  // error. Returns immediately on an error; the threads are then detached and accept no more tasks.
  // The threads retain `task`, which must own its captured state.
  absl::Status RunUntilError(Task task);

 private:
  struct SharedState;

  absl::Status DispatchTask(Task task, bool returns_on_error);

  std::shared_ptr<SharedState> state_;
  std::vector<std::thread> threads_;
  bool is_abandoned_ = false;
};

}  // namespace caravan
