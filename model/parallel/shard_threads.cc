#include "model/parallel/shard_threads.h"

#include <condition_variable>
#include <mutex>
#include <utility>

namespace caravan {

struct ShardThreads::SharedState {
  void RunWorkerLoop(int shard_index) {
    std::unique_lock lock(mutex);
    for (int64_t num_completed_tasks = 0;; ++num_completed_tasks) {
      task_available.wait(lock, [&] { return task_count > num_completed_tasks; });
      if (!task) return;
      lock.unlock();
      const absl::Status task_status = task(shard_index);
      lock.lock();
      status.Update(task_status);
      if (--num_running_shards == 0 || !task_status.ok()) task_finished.notify_one();
    }
  }

  std::mutex mutex;
  std::condition_variable task_available;
  std::condition_variable task_finished;
  Task task;  // If empty, the threads exit.
  int64_t task_count = 0;
  size_t num_running_shards = 0;
  absl::Status status;
};

ShardThreads::ShardThreads(int num_shards) : state_(std::make_shared<SharedState>()) {
  for (int shard_index = 0; shard_index < num_shards && num_shards > 1; ++shard_index) {
    threads_.emplace_back([state = state_, shard_index] { state->RunWorkerLoop(shard_index); });
  }
}

ShardThreads::~ShardThreads() {
  if (!is_abandoned_) {
    const std::scoped_lock lock(state_->mutex);
    state_->task = nullptr;
    ++state_->task_count;
    state_->task_available.notify_all();
  }
  for (std::thread& thread : threads_) is_abandoned_ ? thread.detach() : thread.join();
}

absl::Status ShardThreads::RunOnAllShards(Task task) {
  return DispatchTask(std::move(task), /*returns_on_error=*/false);
}

absl::Status ShardThreads::RunUntilError(Task task) {
  return DispatchTask(std::move(task), /*returns_on_error=*/true);
}

absl::Status ShardThreads::DispatchTask(Task task, bool returns_on_error) {
  if (threads_.empty()) return task(0);
  std::unique_lock lock(state_->mutex);
  if (is_abandoned_) return state_->status;
  state_->task = std::move(task);
  state_->status = absl::OkStatus();
  state_->num_running_shards = threads_.size();
  ++state_->task_count;
  state_->task_available.notify_all();
  state_->task_finished.wait(lock, [&] {
    return state_->num_running_shards == 0 || (returns_on_error && !state_->status.ok());
  });
  is_abandoned_ = returns_on_error && !state_->status.ok();
  return state_->status;
}

}  // namespace caravan
