#include "cli/support/serve_signals.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "base/logging.h"
#include "base/spdlog.h"

namespace caravan {
namespace {

constexpr std::chrono::milliseconds kParentPollInterval(50);

// A POSIX semaphore, because sem_post is async-signal-safe.
sem_t shutdown_semaphore;

void SetShutdownSignalHandler(void (*handler)(int)) {
  for (const int signal_number : {SIGINT, SIGTERM}) std::signal(signal_number, handler);
}

sigset_t MakeSighupSet() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGHUP);
  return signals;
}

}  // namespace

void InitializeServeSignals() {
  const sigset_t signals = MakeSighupSet();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  sem_init(&shutdown_semaphore, 0, 0);
  // Exiting immediately is safe until the ports open: there are no requests, and downloads resume.
  SetShutdownSignalHandler([](int) {
    FlushLog();
    std::_Exit(0);
  });
}

void EnableGracefulShutdown() {
  SetShutdownSignalHandler([](int) { RequestShutdown(); });
}

void RequestShutdown() { sem_post(&shutdown_semaphore); }

void WaitForShutdownRequest() {
  while (sem_wait(&shutdown_semaphore) != 0) {
    // Retry after EINTR.
  }
}

bool TryConsumeShutdownRequest() { return sem_trywait(&shutdown_semaphore) == 0; }

std::jthread StartSighupThread(std::function<void()> on_sighup) {
  return std::jthread([on_sighup = std::move(on_sighup)](const std::stop_token& stop_token) {
    const std::stop_callback interrupt_wait(
        stop_token, [thread = pthread_self()] { pthread_kill(thread, SIGHUP); });
    const sigset_t signals = MakeSighupSet();
    for (int signal_number = 0;
         sigwait(&signals, &signal_number) == 0 && !stop_token.stop_requested();) {
      on_sighup();
    }
  });
}

// PR_SET_PDEATHSIG would fire when the parent's creating thread exits, and a pipe would stay open
// in the parent's forked children.
std::jthread StartParentMonitorThread(pid_t parent_pid) {
  return std::jthread([parent_pid](const std::stop_token& stop_token) {
    while (getppid() == parent_pid) {
      if (stop_token.stop_requested()) return;
      std::this_thread::sleep_for(kParentPollInterval);
    }
    spdlog::warn("Shutting down, because process {} has exited or is not the parent", parent_pid);
    std::raise(SIGTERM);
    std::raise(SIGTERM);  // Ends the grace period.
  });
}

}  // namespace caravan
