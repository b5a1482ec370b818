#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace caravan {

// Writes lines to a file descriptor from a background thread, so that callers never block.
// Lines that overflow the queue or fail to be written are dropped and counted. Thread-safe.
class LogWriter {
 public:
  enum class Priority : uint8_t { kLow, kHigh };

  // Returns the line that reports `num_dropped_lines`. The report is written at the position of
  // the dropped lines, as soon as the descriptor is writable.
  using DropReportFormatter = std::function<std::string(int64_t num_dropped_lines)>;

  // Low-priority lines may fill `capacity_bytes`, and high-priority lines twice that.
  LogWriter(int descriptor, int64_t capacity_bytes, DropReportFormatter format_drop_report);

  // Writes the queued lines first, so it blocks until `descriptor` is writable.
  ~LogWriter();

  void Enqueue(std::string line, Priority priority);

  // Waits up to `timeout` for the queue to empty. After that, drops the low-priority lines and
  // waits up to `timeout` for the high-priority lines. Returns true if the queue is empty.
  // Async-signal-safe.
  bool Flush(std::chrono::milliseconds timeout);

  int64_t num_dropped_lines() const { return num_dropped_lines_; }

 private:
  struct Entry {
    std::string line;
    Priority priority;
    int64_t num_dropped_after = 0;  // Lines that overflowed while this entry was the last.
  };

  void WriteEntries(const std::stop_token& stop_token);
  bool WriteLine(const std::string& line);
  void WriteDropReport();
  bool WaitUntilEmpty(std::chrono::milliseconds timeout) const;

  const int descriptor_;
  const int64_t capacity_bytes_;
  const DropReportFormatter format_drop_report_;

  std::mutex mutex_;
  std::condition_variable_any entry_available_;
  std::deque<Entry> queue_;                 // The front entry stays queued while it is written.
  std::atomic<int64_t> pending_bytes_ = 0;  // Zero only if every line and report has been handled.
  std::atomic<int64_t> num_dropped_lines_ = 0;
  std::atomic<bool> drop_low_priority_ = false;

  // Used only by `thread_`.
  int64_t num_unreported_drops_ = 0;
  bool has_partial_line_ = false;

  std::jthread thread_;
};

}  // namespace caravan
