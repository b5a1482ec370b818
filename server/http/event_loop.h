#pragma once

#include <functional>
#include <memory>

#include "absl/time/time.h"

namespace caravan {

// One thread that runs callbacks. It wraps Boost.Asio, which compiles slowly.
class EventLoop {
 public:
  using Callback = std::move_only_function<void()>;

  // A socket's descriptor and a timer. Use it only on the loop's thread. Each callback must keep
  // its Watcher alive, and runs at most once.
  class Watcher {
   public:
    // Takes ownership of `fd`.
    Watcher(EventLoop& loop, int fd);
    ~Watcher();

    void WaitUntilReadable(Callback callback);
    void WaitUntilWritable(Callback callback);

    // Replaces the previous timer.
    void SetTimer(absl::Duration delay, Callback callback);
    void CancelTimer();

    // Closes the descriptor, and discards the pending callbacks.
    void Close();

   private:
    struct State;

    const std::unique_ptr<State> state_;
  };

  EventLoop();
  ~EventLoop();

  // Thread-safe. After Stop, `callback` is only destroyed, with the loop.
  void PostCallback(Callback callback);

  // Joins the thread. Idempotent.
  void Stop();

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace caravan
