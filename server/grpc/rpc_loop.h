#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "grpcpp/completion_queue.h"
#include "server/grpc/upload_meter.h"
#include "server/transport/call_policy.h"
#include "server/transport/tenant_task_pool.h"

namespace caravan {

// A port's threads. Polling threads process the completion queue, and task_pool() runs the request
// handlers.
//
// gRPC's callback API is equivalent, but in version 1.51 its threads sleep for 100 ms after each
// idle second, which delays a request that arrives then.
class RpcLoop {
 public:
  // Runs once, on any of the polling threads. `ok` comes from CompletionQueue::Next.
  using Handler = std::function<void(bool ok)>;
  static void* CreateTag(Handler handler) { return new Handler(std::move(handler)); }
  // The loop deletes each tag that queue_ returns. Call this for a tag that queue_ never returns.
  static void DeleteTag(void* tag) { delete static_cast<Handler*>(tag); }

  RpcLoop(CallPolicy& policy, std::unique_ptr<grpc::ServerCompletionQueue> queue);

  // Blocks until every call is destroyed. The server must have shut down, and no call may be woken
  // any more.
  ~RpcLoop();

  void AdjustCallCount(int delta);

  TenantTaskPool& task_pool() { return task_pool_; }
  CallPolicy& policy() const { return policy_; }
  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }
  UploadMeter& upload_meter() { return upload_meter_; }
  std::atomic<int>& num_unsent_errors() { return num_unsent_errors_; }

 private:
  void PollQueue();

  CallPolicy& policy_;
  std::atomic<int> num_unsent_errors_ = 0;  // Calls whose error status is a pending write.

  std::mutex mutex_;  // Guards num_calls_.
  std::condition_variable calls_destroyed_;
  int num_calls_ = 0;

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  UploadMeter upload_meter_;
  TenantTaskPool task_pool_;
  std::vector<std::jthread> threads_;
};

}  // namespace caravan
