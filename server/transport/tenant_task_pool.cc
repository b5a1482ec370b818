#include "server/transport/tenant_task_pool.h"

#include <algorithm>
#include <utility>

namespace caravan {

TenantTaskPool::TenantTaskPool() {
  constexpr int kNumThreads = 4;
  for (int i = 0; i < kNumThreads; ++i) {
    threads_.emplace_back(std::bind_front(&TenantTaskPool::RunTasks, this));
  }
}

void TenantTaskPool::EnqueueTask(const std::string& tenant, Task task) {
  {
    const std::scoped_lock lock(mutex_);
    auto queue = std::ranges::find(tenant_queues_, tenant, &TenantQueue::tenant);
    if (queue == tenant_queues_.end()) queue = tenant_queues_.emplace(queue, tenant);
    queue->tasks.push_back(std::move(task));
  }
  task_available_.notify_one();
}

void TenantTaskPool::RunTasks(const std::stop_token& stop_token) {
  while (Task task = WaitForTask(stop_token)) task();
}

TenantTaskPool::Task TenantTaskPool::WaitForTask(const std::stop_token& stop_token) {
  std::unique_lock lock(mutex_);
  if (!task_available_.wait(lock, stop_token, [this] { return !tenant_queues_.empty(); })) {
    return nullptr;
  }
  tenant_queues_.splice(tenant_queues_.end(), tenant_queues_, tenant_queues_.begin());
  std::deque<Task>& tasks = tenant_queues_.back().tasks;
  Task task = std::move(tasks.front());
  tasks.pop_front();
  if (tasks.empty()) tenant_queues_.pop_back();
  return task;
}

}  // namespace caravan
