#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace caravan {

// A fork-join pool for jobs of a few microseconds. Workers spin between the jobs of a step, and
// block after kSpinTimeout. One thread at a time may call ParallelFor, and it runs as worker 0.
class ThreadPool {
 public:
  using TaskFunction = absl::FunctionRef<void(int task_index, int worker_index)>;

  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return static_cast<int>(task_ranges_.size()); }

  // Each worker runs its own contiguous range of tasks in order, so it can prefetch for the next
  // task, and then steals from the ends of the other ranges. A descheduled worker therefore delays
  // the job only if it has started a task.
  void ParallelFor(int num_tasks, TaskFunction run_task);

  // Returns the start of a worker's range, which is also the end of the previous worker's.
  int GetFirstTaskIndex(int num_tasks, int worker_index) const {
    return int64_t{num_tasks} * worker_index / num_threads();
  }

 private:
  // A worker's pending tasks: the begin index in the low 32 bits, and the end in the high 32.
  struct alignas(64) TaskRange {
    std::atomic<int64_t> packed_bounds;
  };

  void RunWorkerLoop(int worker_index);
  // Returns the epoch of the first active job after `last_epoch`.
  uint32_t WaitForNextJob(uint32_t last_epoch);
  void RunTasks(int worker_index);

  std::vector<TaskRange> task_ranges_;

  // Odd while a job is active. A worker increments num_busy_workers_ before it checks that the job
  // is still active; the caller ends the job before it waits for that count to reach zero.
  alignas(64) std::atomic<uint32_t> job_epoch_ = 0;
  const TaskFunction* run_task_ = nullptr;  // If null in an active job, the workers exit.
  alignas(64) std::atomic<int> num_busy_workers_ = 0;

  std::vector<std::jthread> workers_;
};

}  // namespace caravan
