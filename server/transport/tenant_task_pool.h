#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace caravan {

// The threads that run a port's request handlers, so that tokenizing long prompts does not delay
// open streams. Thread-safe.
class TenantTaskPool {
 public:
  using Task = std::move_only_function<void()>;

  TenantTaskPool();

  // Tenants are served round-robin, so a task waits for at most one task of each other tenant.
  void EnqueueTask(const std::string& tenant, Task task);

 private:
  struct TenantQueue {
    std::string tenant;
    std::deque<Task> tasks;  // Not empty.
  };

  void RunTasks(const std::stop_token& stop_token);
  // Returns null once a stop is requested and no task is queued.
  Task WaitForTask(const std::stop_token& stop_token);

  std::mutex mutex_;  // Guards tenant_queues_.
  std::condition_variable_any task_available_;
  std::list<TenantQueue> tenant_queues_;
  std::vector<std::jthread> threads_;
};

}  // namespace caravan
