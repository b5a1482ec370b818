#pragma once

#include <optional>

#include "cli/support/time_util.h"
#include "curl/curl.h"

namespace caravan {

// Drives a libcurl multi handle with epoll. An iteration visits only the sockets that are ready,
// whereas curl_multi_perform makes system calls for every transfer.
class CurlEventLoop {
 public:
  CurlEventLoop();
  CurlEventLoop(const CurlEventLoop&) = delete;
  CurlEventLoop& operator=(const CurlEventLoop&) = delete;
  ~CurlEventLoop();

  CURLM* multi_handle() const { return multi_handle_; }

  // Waits for at most one second, and advances the transfers that are ready or have timed out.
  void RunIteration();

 private:
  static int OnSocketChange(CURL* handle, curl_socket_t socket, int action, void* user_data,
                            void* socket_data);
  static int OnTimerChange(CURLM* multi_handle, long timeout_ms, void* user_data);

  int epoll_descriptor_ = -1;
  CURLM* multi_handle_ = nullptr;
  std::optional<SteadyClock::time_point> timer_deadline_;
};

}  // namespace caravan
