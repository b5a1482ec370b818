#pragma once

#include <mutex>
#include <vector>

namespace caravan {

// Records the requests that a mock server receives. Thread-safe.
template <typename Request>
class RequestRecorder {
 public:
  std::vector<Request> GetRequests() const {
    const std::scoped_lock lock(mutex_);
    return requests_;
  }

 protected:
  void RecordRequest(const Request& request) {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(request);
  }

 private:
  mutable std::mutex mutex_;
  std::vector<Request> requests_;
};

}  // namespace caravan
