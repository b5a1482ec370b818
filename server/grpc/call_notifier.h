#pragma once

#include <atomic>
#include <list>

#include "absl/synchronization/mutex.h"
#include "grpcpp/alarm.h"
#include "server/grpc/rpc_loop.h"
#include "server/transport/responder.h"

namespace caravan {

// Wakes any number of calls of one RpcLoop, in constant time for the notifying thread. Thread-safe.
class CallNotifier {
 public:
  // Registers a call's waker for this object's lifetime. `notifier` must outlive this object.
  class Registration {
   public:
    Registration(CallNotifier& notifier, RpcLoop& loop, Waker wake);
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

   private:
    CallNotifier& notifier_;
    std::list<Waker>::iterator entry_;
  };

  // Schedules WakeAllCalls on a thread of the calls' loop.
  void NotifyAsync();

  // Runs every waker on the calling thread.
  void WakeAllCalls();

 private:
  absl::Mutex wakers_mutex_;
  std::list<Waker> wakers_ ABSL_GUARDED_BY(wakers_mutex_);

  std::atomic<RpcLoop*> loop_ = nullptr;  // Null while wakers_ is empty.
  std::atomic<bool> alarm_is_set_ = false;
  grpc::Alarm alarm_;
};

}  // namespace caravan
