#pragma once

#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "model/hub/http_client.h"
#include "model/hub/hub.h"

namespace caravan {

// Returns the delay that a response requests in its RateLimit or Retry-After header.
std::optional<absl::Duration> ParseRetryDelay(const HubResponse& response);

// huggingface_hub's retry schedule for one request: a transport failure or HTTP 408, 429, 500, 502,
// 503 or 504 is retried after 1, 2, 4, 8 and 8 seconds, or after the delay that it requests.
class RetryPolicy {
 public:
  explicit RetryPolicy(SleepFunction sleep_function) : sleep_function_(std::move(sleep_function)) {}

  // If `result`, of a request for `url`, is to be retried, sleeps and returns true.
  bool WaitBeforeRetry(const std::string& url, const absl::StatusOr<HubResponse>& result);

  // Restarts the schedule.
  void ResetRetryCount() { num_retries_ = 0; }

 private:
  const SleepFunction sleep_function_;
  int num_retries_ = 0;
};

}  // namespace caravan
