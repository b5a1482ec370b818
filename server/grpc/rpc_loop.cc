#include "server/grpc/rpc_loop.h"

namespace caravan {
namespace {

constexpr int kNumPollingThreads = 3;

}  // namespace

RpcLoop::RpcLoop(CallPolicy& policy, std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : policy_(policy), queue_(std::move(queue)) {
  for (int i = 0; i < kNumPollingThreads; ++i) threads_.emplace_back([this] { PollQueue(); });
}

RpcLoop::~RpcLoop() {
  std::unique_lock lock(mutex_);
  calls_destroyed_.wait(lock, [this] { return num_calls_ == 0; });
  lock.unlock();
  queue_->Shutdown();
}

void RpcLoop::AdjustCallCount(int delta) {
  const std::scoped_lock lock(mutex_);
  num_calls_ += delta;
  if (num_calls_ == 0) calls_destroyed_.notify_one();
}

void RpcLoop::PollQueue() {
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    (*static_cast<Handler*>(tag))(ok);
    DeleteTag(tag);
  }
}

}  // namespace caravan
