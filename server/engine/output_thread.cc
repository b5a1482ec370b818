#include "server/engine/output_thread.h"

#include <pthread.h>

#include <utility>

namespace caravan {

OutputThread::OutputThread(std::function<void(OutputFeedback)> on_feedback)
    : on_feedback_(std::move(on_feedback)), thread_([this] { RunLoop(); }) {
  pthread_setname_np(thread_.native_handle(), "output");
}

void OutputThread::AddRequest(std::unique_ptr<RequestOutputBuilder> builder) {
  const std::scoped_lock lock(mutex_);
  new_builders_.push_back(std::move(builder));
}

void OutputThread::EnqueueOutput(SchedulerOutput output) {
  std::unique_lock lock(mutex_);
  capacity_available_.wait(lock, [this] { return output_queue_.size() < kMaxQueuedOutputs; });
  output_queue_.push_back(std::move(output));
  lock.unlock();
  output_available_.notify_one();
}

void OutputThread::Stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  output_available_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void OutputThread::RunLoop() {
  while (true) {
    std::unique_lock lock(mutex_);
    output_available_.wait(lock, [this] { return !output_queue_.empty() || is_stopping_; });
    if (output_queue_.empty()) return;
    std::vector<std::unique_ptr<RequestOutputBuilder>> builders = std::exchange(new_builders_, {});
    const SchedulerOutput output = std::move(output_queue_.front());
    output_queue_.pop_front();
    lock.unlock();
    capacity_available_.notify_one();

    for (auto& builder : builders) processor_.AddRequest(std::move(builder));
    OutputFeedback feedback = processor_.ProcessOutput(output);
    if (!feedback.empty()) on_feedback_(std::move(feedback));
    processor_.DeliverOutputs();
  }
}

}  // namespace caravan
