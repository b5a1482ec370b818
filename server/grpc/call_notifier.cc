#include "server/grpc/call_notifier.h"

#include <utility>
#include <vector>

namespace caravan {

CallNotifier::Registration::Registration(CallNotifier& notifier, RpcLoop& loop, Waker wake)
    : notifier_(notifier) {
  const absl::MutexLock lock(&notifier_.wakers_mutex_);
  entry_ = notifier_.wakers_.insert(notifier_.wakers_.end(), std::move(wake));
  notifier_.loop_ = &loop;
}

CallNotifier::Registration::~Registration() {
  const absl::MutexLock lock(&notifier_.wakers_mutex_);
  notifier_.wakers_.erase(entry_);
  if (notifier_.wakers_.empty()) notifier_.loop_ = nullptr;
}

void CallNotifier::NotifyAsync() {
  RpcLoop* const loop = loop_;
  if (loop == nullptr || alarm_is_set_.exchange(true)) return;
  alarm_.Set(loop->queue(), gpr_inf_past(GPR_CLOCK_MONOTONIC),
             RpcLoop::CreateTag([this](bool /*ok*/) {
               alarm_is_set_ = false;
               WakeAllCalls();
             }));
}

void CallNotifier::WakeAllCalls() {
  absl::ReleasableMutexLock lock(&wakers_mutex_);
  const std::vector<Waker> wakers(wakers_.begin(), wakers_.end());
  lock.Release();
  for (const Waker& wake : wakers) wake();
}

}  // namespace caravan
