#include "cli/bench/curl_event_loop.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>

namespace caravan {

CurlEventLoop::CurlEventLoop() : epoll_descriptor_(epoll_create1(EPOLL_CLOEXEC)) {
  curl_global_init(CURL_GLOBAL_DEFAULT);
  multi_handle_ = curl_multi_init();
  curl_multi_setopt(multi_handle_, CURLMOPT_SOCKETFUNCTION, OnSocketChange);
  curl_multi_setopt(multi_handle_, CURLMOPT_SOCKETDATA, this);
  curl_multi_setopt(multi_handle_, CURLMOPT_TIMERFUNCTION, OnTimerChange);
  curl_multi_setopt(multi_handle_, CURLMOPT_TIMERDATA, this);
}

CurlEventLoop::~CurlEventLoop() {
  curl_multi_cleanup(multi_handle_);
  curl_global_cleanup();
  close(epoll_descriptor_);
}

void CurlEventLoop::RunIteration() {
  using std::chrono::milliseconds;
  milliseconds timeout(1000);
  if (timer_deadline_) {
    timeout = std::clamp(std::chrono::ceil<milliseconds>(*timer_deadline_ - SteadyClock::now()),
                         milliseconds(0), timeout);
  }
  std::array<epoll_event, 256> events;
  const int num_events = epoll_wait(epoll_descriptor_, events.data(), events.size(),
                                    static_cast<int>(timeout.count()));
  int num_running_transfers = 0;
  for (int i = 0; i < num_events; ++i) {
    const int mask =
        ((events[i].events & (EPOLLIN | EPOLLHUP | EPOLLERR)) != 0 ? CURL_CSELECT_IN : 0) |
        ((events[i].events & EPOLLOUT) != 0 ? CURL_CSELECT_OUT : 0);
    curl_multi_socket_action(multi_handle_, events[i].data.fd, mask, &num_running_transfers);
  }
  if (num_events <= 0 || (timer_deadline_ && *timer_deadline_ <= SteadyClock::now())) {
    if (timer_deadline_ <= SteadyClock::now()) timer_deadline_.reset();
    curl_multi_socket_action(multi_handle_, CURL_SOCKET_TIMEOUT, 0, &num_running_transfers);
  }
}

int CurlEventLoop::OnSocketChange(CURL* /*handle*/, curl_socket_t socket, int action,
                                  void* user_data, void* /*socket_data*/) {
  const int epoll_descriptor = static_cast<CurlEventLoop*>(user_data)->epoll_descriptor_;
  epoll_event event = {.events = 0, .data = {.fd = socket}};
  if (action == CURL_POLL_REMOVE) {
    epoll_ctl(epoll_descriptor, EPOLL_CTL_DEL, socket, &event);
    return 0;
  }
  if ((action & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
  if ((action & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
  if (epoll_ctl(epoll_descriptor, EPOLL_CTL_MOD, socket, &event) == 0) return 0;
  return errno == ENOENT ? epoll_ctl(epoll_descriptor, EPOLL_CTL_ADD, socket, &event) : -1;
}

int CurlEventLoop::OnTimerChange(CURLM* /*multi_handle*/, long timeout_ms, void* user_data) {
  auto& deadline = static_cast<CurlEventLoop*>(user_data)->timer_deadline_;
  deadline.reset();
  if (timeout_ms >= 0) deadline = SteadyClock::now() + std::chrono::milliseconds(timeout_ms);
  return 0;
}

}  // namespace caravan
