#include "base/thread_pool.h"

#include <chrono>

#include "hwy/cache_control.h"

namespace caravan {
namespace {

// TaskRange::packed_bounds is begin + end * kEndMultiplier.
constexpr int64_t kEndMultiplier = int64_t{1} << 32;

// Longer than the interval between two consecutive steps.
constexpr auto kSpinTimeout = std::chrono::microseconds(500);

// Returns false if `condition` is still false after kSpinTimeout. Yields periodically, because the
// awaited thread, or one that sends a response, may need this core.
template <typename Condition>
bool SpinUntil(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTimeout;
  do {
    for (int i = 0; i < 256; ++i) {
      if (condition()) return true;
      hwy::Pause();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : task_ranges_(num_threads) {
  for (int worker_index = 1; worker_index < num_threads; ++worker_index) {
    workers_.emplace_back([this, worker_index] { RunWorkerLoop(worker_index); });
  }
}

ThreadPool::~ThreadPool() {
  run_task_ = nullptr;
  ++job_epoch_;
  job_epoch_.notify_all();
}

void ThreadPool::ParallelFor(int num_tasks, TaskFunction run_task) {
  if (num_tasks <= 1 || workers_.empty()) {
    for (int i = 0; i < num_tasks; ++i) run_task(i, 0);
    return;
  }
  for (int worker_index = 0; worker_index < num_threads(); ++worker_index) {
    const int begin = GetFirstTaskIndex(num_tasks, worker_index);
    const int end = GetFirstTaskIndex(num_tasks, worker_index + 1);
    task_ranges_[worker_index].packed_bounds.store(begin + end * kEndMultiplier,
                                                   std::memory_order_relaxed);
  }
  run_task_ = &run_task;
  ++job_epoch_;
  job_epoch_.notify_all();
  RunTasks(0);
  ++job_epoch_;
  while (!SpinUntil([this] { return num_busy_workers_ == 0; })) {
  }
}

void ThreadPool::RunWorkerLoop(int worker_index) {
  for (uint32_t epoch = 0;;) {
    epoch = WaitForNextJob(epoch);
    ++num_busy_workers_;
    if (job_epoch_ == epoch) {
      if (run_task_ == nullptr) return;
      RunTasks(worker_index);
    }
    --num_busy_workers_;
  }
}

uint32_t ThreadPool::WaitForNextJob(uint32_t last_epoch) {
  uint32_t epoch = last_epoch;
  const auto has_new_job = [&] {
    epoch = job_epoch_;
    return epoch != last_epoch && epoch % 2 == 1;
  };
  while (!SpinUntil(has_new_job)) job_epoch_.wait(epoch);
  return epoch;
}

void ThreadPool::RunTasks(int worker_index) {
  for (int i = 0; i < num_threads(); ++i) {
    const bool is_own_range = i == 0;
    std::atomic<int64_t>& range = task_ranges_[(worker_index + i) % num_threads()].packed_bounds;
    for (int64_t bounds = range.load(std::memory_order_relaxed);
         bounds % kEndMultiplier < bounds / kEndMultiplier;) {
      const int64_t new_bounds = is_own_range ? bounds + 1 : bounds - kEndMultiplier;
      if (!range.compare_exchange_weak(bounds, new_bounds, std::memory_order_relaxed)) continue;
      (*run_task_)(is_own_range ? bounds % kEndMultiplier : new_bounds / kEndMultiplier,
                   worker_index);
      bounds = new_bounds;
    }
  }
}

}  // namespace caravan
