#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "scheduler/constraints/resource_meter.h"

namespace caravan {

struct GrammarJob {
  std::string queue_name;  // Identifies a tenant and a kind of job.
  std::move_only_function<void(YieldFunction)> run;
};

// Runs grammar compilations and matchers, so that no queue's jobs can starve another queue's.
// Queues are served round-robin. A job that yields becomes a long job: another thread replaces its
// thread, and it alternates with the other long jobs in time slices. Threads start on demand.
// Thread-safe.
class GrammarWorkerPool {
 public:
  // A queue starts no job while it has this many long jobs.
  static constexpr int kMaxLongJobsPerQueue = 2;

  // At most `concurrency` short jobs, and as many long jobs, use a core at any time.
  explicit GrammarWorkerPool(int concurrency) : concurrency_(concurrency) {}
  ~GrammarWorkerPool() { Stop(); }

  void PostJobs(std::vector<GrammarJob> jobs);

  // Discards the queued jobs and any later ones, interrupts the running jobs, and waits for them.
  void Stop();

 private:
  static constexpr int kMaxThreads = 256;

  struct Queue {
    std::deque<GrammarJob> jobs;
    int num_running_jobs = 0;
    int num_long_jobs = 0;
    bool is_in_ready_queues = false;
  };
  using QueueEntry = std::map<std::string, Queue>::iterator;

  void RunWorker();
  void RunJob(QueueEntry entry, std::unique_lock<std::mutex>& lock);
  absl::Status YieldCore(QueueEntry entry, bool& is_long_job);

  // These require mutex_.
  void EnqueueIfReady(QueueEntry entry);
  void WakeWorkers();

  const int concurrency_;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable job_available_;
  std::condition_variable time_slice_available_;
  std::map<std::string, Queue> queues_;  // The queues that have a queued or running job.
  std::deque<QueueEntry> ready_queues_;
  std::vector<std::thread> threads_;
  int num_short_jobs_ = 0;
  int num_long_jobs_ = 0;
  // Time slice n may start when n < num_ended_slices_ + concurrency_.
  int64_t num_requested_slices_ = 0;
  int64_t num_ended_slices_ = 0;
  bool is_stopped_ = false;
};

}  // namespace caravan
