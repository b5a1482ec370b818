#include "base/log_writer.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string_view>
#include <utility>

namespace caravan {
namespace {

// Returns the number of bytes written, which is less than `bytes.size()` only after an error.
size_t WriteAllBytes(int descriptor, std::string_view bytes) {
  size_t offset = 0;
  while (offset < bytes.size()) {
    const ssize_t num_bytes = write(descriptor, bytes.data() + offset, bytes.size() - offset);
    if (num_bytes > 0) {
      offset += num_bytes;
    } else if (num_bytes < 0 && errno == EAGAIN) {
      // Another process that shares the descriptor has set O_NONBLOCK.
      pollfd request = {.fd = descriptor, .events = POLLOUT};
      poll(&request, 1, -1);
    } else if (num_bytes == 0 || errno != EINTR) {
      break;
    }
  }
  return offset;
}

}  // namespace

LogWriter::LogWriter(int descriptor, int64_t capacity_bytes, DropReportFormatter format_drop_report)
    : descriptor_(descriptor),
      capacity_bytes_(capacity_bytes),
      format_drop_report_(std::move(format_drop_report)) {
  // The thread inherits a full signal mask. Its writes then fail instead of raising SIGPIPE or
  // SIGXFSZ, and a signal handler that calls Flush never runs on it.
  sigset_t all_signals;
  sigset_t previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  thread_ = std::jthread([this](const std::stop_token& stop_token) { WriteEntries(stop_token); });
  pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
}

LogWriter::~LogWriter() = default;

void LogWriter::Enqueue(std::string line, Priority priority) {
  const int64_t limit_bytes = priority == Priority::kHigh ? 2 * capacity_bytes_ : capacity_bytes_;
  {
    const std::scoped_lock lock(mutex_);
    if (!queue_.empty() && pending_bytes_ + std::ssize(line) > limit_bytes) {
      ++queue_.back().num_dropped_after;
      ++num_dropped_lines_;
      return;
    }
    pending_bytes_ += std::ssize(line);
    queue_.push_back({std::move(line), priority});
  }
  entry_available_.notify_one();
}

bool LogWriter::Flush(std::chrono::milliseconds timeout) {
  if (WaitUntilEmpty(timeout)) return true;
  drop_low_priority_ = true;
  const bool is_empty = WaitUntilEmpty(timeout);
  drop_low_priority_ = false;
  return is_empty;
}

void LogWriter::WriteEntries(const std::stop_token& stop_token) {
  std::unique_lock lock(mutex_);
  while (entry_available_.wait(lock, stop_token, [this] { return !queue_.empty(); })) {
    const Entry& entry = queue_.front();  // push_back does not invalidate this reference.
    lock.unlock();
    const bool should_write = entry.priority == Priority::kHigh || !drop_low_priority_;
    if (should_write) WriteDropReport();
    if (!should_write || !WriteLine(entry.line)) {
      ++num_unreported_drops_;
      ++num_dropped_lines_;
    }
    lock.lock();
    const int64_t entry_bytes = std::ssize(entry.line);
    num_unreported_drops_ += entry.num_dropped_after;
    queue_.pop_front();
    if (queue_.empty() && num_unreported_drops_ > 0) {
      lock.unlock();
      WriteDropReport();
      lock.lock();
    }
    pending_bytes_ -= entry_bytes;
  }
}

bool LogWriter::WriteLine(const std::string& line) {
  if (has_partial_line_ && WriteAllBytes(descriptor_, "\n") == 0) return false;
  const size_t num_bytes = WriteAllBytes(descriptor_, line);
  has_partial_line_ = num_bytes > 0 && num_bytes < line.size();
  return num_bytes == line.size();
}

void LogWriter::WriteDropReport() {
  if (num_unreported_drops_ > 0 && WriteLine(format_drop_report_(num_unreported_drops_))) {
    num_unreported_drops_ = 0;
  }
}

// Polls, because a signal handler cannot wait on a condition variable.
bool LogWriter::WaitUntilEmpty(std::chrono::milliseconds timeout) const {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (pending_bytes_ > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return pending_bytes_ == 0;
}

}  // namespace caravan
