#include "scheduler/constraints/worker_pool.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace caravan {

void GrammarWorkerPool::PostJobs(std::vector<GrammarJob> jobs) {
  const std::scoped_lock lock(mutex_);
  if (is_stopped_) return;
  for (GrammarJob& job : jobs) {
    const QueueEntry entry = queues_.try_emplace(job.queue_name).first;
    entry->second.jobs.push_back(std::move(job));
    EnqueueIfReady(entry);
  }
  WakeWorkers();
}

void GrammarWorkerPool::Stop() {
  std::unique_lock lock(mutex_);
  is_stopped_ = true;
  job_available_.notify_all();
  time_slice_available_.notify_all();
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
}

void GrammarWorkerPool::EnqueueIfReady(QueueEntry entry) {
  Queue& queue = entry->second;
  if (queue.is_in_ready_queues || queue.jobs.empty() || queue.num_long_jobs >= kMaxLongJobsPerQueue)
    return;
  queue.is_in_ready_queues = true;
  ready_queues_.push_back(entry);
}

void GrammarWorkerPool::WakeWorkers() {
  if (ready_queues_.empty() || is_stopped_) return;
  try {
    while (threads_.size() < std::min(num_long_jobs_ + concurrency_, kMaxThreads)) {
      pthread_setname_np(threads_.emplace_back([this] { RunWorker(); }).native_handle(), "grammar");
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // The jobs wait for an existing thread, or for the next call.
  }
  for (int i = num_short_jobs_; i < concurrency_; ++i) job_available_.notify_one();
}

void GrammarWorkerPool::RunWorker() {
  std::unique_lock lock(mutex_);
  while (true) {
    job_available_.wait(lock, [this] {
      return is_stopped_ || (!ready_queues_.empty() && num_short_jobs_ < concurrency_);
    });
    if (is_stopped_) return;
    const QueueEntry entry = ready_queues_.front();
    ready_queues_.pop_front();
    entry->second.is_in_ready_queues = false;
    if (entry->second.num_long_jobs < kMaxLongJobsPerQueue) RunJob(entry, lock);
  }
}

void GrammarWorkerPool::RunJob(QueueEntry entry, std::unique_lock<std::mutex>& lock) {
  Queue& queue = entry->second;
  auto run = std::move(queue.jobs.front().run);
  queue.jobs.pop_front();
  ++queue.num_running_jobs;
  ++num_short_jobs_;
  EnqueueIfReady(entry);

  lock.unlock();
  bool is_long_job = false;
  run([&] { return YieldCore(entry, is_long_job); });
  run = nullptr;
  lock.lock();

  if (is_long_job) {
    --queue.num_long_jobs;
    --num_long_jobs_;
    ++num_ended_slices_;
    time_slice_available_.notify_all();
    EnqueueIfReady(entry);
  } else {
    --num_short_jobs_;
  }
  if (--queue.num_running_jobs == 0 && queue.jobs.empty()) queues_.erase(entry);
}

absl::Status GrammarWorkerPool::YieldCore(QueueEntry entry, bool& is_long_job) {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_long_job, true)) {
    ++num_ended_slices_;
    time_slice_available_.notify_all();
  } else {
    ++entry->second.num_long_jobs;
    ++num_long_jobs_;
    --num_short_jobs_;
    WakeWorkers();
  }
  const int64_t slice_index = num_requested_slices_++;
  time_slice_available_.wait(
      lock, [&] { return is_stopped_ || slice_index < num_ended_slices_ + concurrency_; });
  return is_stopped_ ? absl::UnavailableError("the server is shutting down") : absl::OkStatus();
}

}  // namespace caravan
