#include "server/http/event_loop.h"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <thread>
#include <utility>

namespace caravan {

namespace asio = boost::asio;

struct EventLoop::State {
  asio::io_context io_context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_guard{io_context.get_executor()};
  std::thread thread;
};

struct EventLoop::Watcher::State {
  explicit State(asio::io_context& io_context) : descriptor(io_context), timer(io_context) {}

  void WaitForEvent(asio::posix::descriptor_base::wait_type event, Callback callback) {
    descriptor.async_wait(event, [this, callback = std::move(callback)](
                                     const boost::system::error_code& /*error*/) mutable {
      if (fd >= 0) callback();
    });
  }

  asio::posix::stream_descriptor descriptor;
  asio::steady_timer timer;
  // Cancellation does not affect a handler that Asio has already queued, so handlers check
  // `timer_generation` and `fd`.
  int64_t timer_generation = 0;
  int fd = -1;  // Negative after Close.
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {
  state_->thread = std::thread([this] {
    // OpenSSL writes to sockets without MSG_NOSIGNAL.
    sigset_t blocked_signals;
    sigemptyset(&blocked_signals);
    sigaddset(&blocked_signals, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &blocked_signals, nullptr);
    state_->io_context.run();
  });
  pthread_setname_np(state_->thread.native_handle(), "http");
}

EventLoop::~EventLoop() { Stop(); }

void EventLoop::PostCallback(Callback callback) {
  asio::post(state_->io_context, std::move(callback));
}

void EventLoop::Stop() {
  state_->io_context.stop();
  if (state_->thread.joinable()) state_->thread.join();
}

EventLoop::Watcher::Watcher(EventLoop& loop, int fd)
    : state_(std::make_unique<State>(loop.state_->io_context)) {
  state_->fd = fd;
  boost::system::error_code error;
  // If epoll rejects `fd`, each wait completes immediately, and I/O on the socket fails.
  if (state_->descriptor.assign(fd, error)) shutdown(fd, SHUT_RDWR);
}

EventLoop::Watcher::~Watcher() { Close(); }

void EventLoop::Watcher::WaitUntilReadable(Callback callback) {
  state_->WaitForEvent(asio::posix::descriptor_base::wait_read, std::move(callback));
}

void EventLoop::Watcher::WaitUntilWritable(Callback callback) {
  state_->WaitForEvent(asio::posix::descriptor_base::wait_write, std::move(callback));
}

void EventLoop::Watcher::SetTimer(absl::Duration delay, Callback callback) {
  state_->timer.expires_after(absl::ToChronoNanoseconds(delay));
  state_->timer.async_wait(
      [&state = *state_, generation = ++state_->timer_generation,
       callback = std::move(callback)](const boost::system::error_code& /*error*/) mutable {
        if (generation == state.timer_generation) callback();
      });
}

void EventLoop::Watcher::CancelTimer() {
  ++state_->timer_generation;
  state_->timer.cancel();
}

void EventLoop::Watcher::Close() {
  CancelTimer();
  if (state_->fd < 0) return;
  state_->descriptor.release();
  close(std::exchange(state_->fd, -1));
}

}  // namespace caravan
