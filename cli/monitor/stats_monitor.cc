#include "cli/monitor/stats_monitor.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/timed_wait.h"
#include "cli/client/connection.h"
#include "cli/monitor/stats_screen.h"
#include "cli/support/output.h"
#include "cli/support/time_util.h"

namespace caravan {
namespace {

constexpr std::chrono::seconds kRedrawInterval(1);
constexpr int kNumBackfillIterations = 1000;

// Reads StreamIterationStats on a background thread, so that the screen is still redrawn while an
// idle server sends no records.
class StatsStreamReader {
 public:
  // `state` is a response that has just been received.
  StatsStreamReader(const ClientConnection& connection, const v1::GetServerStateResponse& state)
      : initial_iteration_(state.stats().iteration()),
        clock_offset_(ToAbslTime(state.time()) - GetMonotonicTime()),
        thread_([this, &connection] { ReadStream(connection); }) {}
  ~StatsStreamReader() { context_.TryCancel(); }

  // Blocks until the record for the initial iteration has arrived and `wake_time` has passed.
  // Returns early, with an error, if the stream ends.
  absl::Status WaitUntil(SteadyClock::time_point wake_time) {
    const auto has_ended = [&] { return !stream_status_.ok(); };
    std::unique_lock lock(mutex_);
    state_changed_.wait(lock,
                        [&] { return latest_iteration_ >= initial_iteration_ || has_ended(); });
    WaitUntilDeadline(state_changed_, lock,
                      GetMonotonicTime() + absl::FromChrono(wake_time - SteadyClock::now()),
                      has_ended);
    return stream_status_;
  }

  std::string FormatScreen(const v1::ServerSettings& settings) {
    const std::scoped_lock lock(mutex_);
    return FormatStatsScreen(settings, window_, GetMonotonicTime() + clock_offset_);
  }

 private:
  void ReadStream(const ClientConnection& connection) {
    v1::StreamIterationStatsRequest request;
    request.set_earlier_iterations(kNumBackfillIterations);
    const auto stream = connection.control_stub().StreamIterationStats(&context_, request);
    for (v1::IterationStats stats; stream->Read(&stats);) {
      const std::scoped_lock lock(mutex_);
      if (latest_iteration_ < initial_iteration_) state_changed_.notify_one();
      latest_iteration_ = stats.iteration();
      // Each new record updates the offset, because the server's wall clock may have been set.
      if (latest_iteration_ > initial_iteration_) {
        clock_offset_ = ToAbslTime(stats.time()) - GetMonotonicTime();
      }
      window_.AddRecord(stats);
    }
    const absl::Status status = connection.ConvertSubscriptionStatus(stream->Finish());
    const std::scoped_lock lock(mutex_);
    stream_status_ = status;
    state_changed_.notify_one();
  }

  const int64_t initial_iteration_;
  grpc::ClientContext context_;
  std::mutex mutex_;  // Guards the members from window_ to stream_status_.
  std::condition_variable state_changed_;
  StatsWindow window_;
  absl::Duration clock_offset_;  // The server's wall time minus the local monotonic time.
  int64_t latest_iteration_ = -1;
  absl::Status stream_status_;  // OK until the stream ends.
  std::jthread thread_;
};

// Wraps at spaces. A terminal wraps at any character, which can split a flag name.
std::string WrapLines(absl::string_view text, size_t num_columns) {
  std::string wrapped_text;
  for (absl::string_view line : absl::StrSplit(absl::StripSuffix(text, "\n"), '\n')) {
    while (line.size() > num_columns) {
      const size_t space_index = line.rfind(' ', num_columns);
      if (space_index == absl::string_view::npos) break;
      absl::StrAppend(&wrapped_text, line.substr(0, space_index), "\n");
      line.remove_prefix(space_index + 1);
    }
    absl::StrAppend(&wrapped_text, line, "\n");
  }
  return wrapped_text;
}

absl::Status DrawScreen(const std::string& screen, bool once) {
  winsize terminal_size = {};
  const bool is_terminal = ioctl(STDOUT_FILENO, TIOCGWINSZ, &terminal_size) == 0;
  if (!is_terminal) return PrintText(once ? screen : screen + '\n');
  constexpr absl::string_view kClearScreenSequence = "\x1b[H\x1b[J";
  return PrintText(
      absl::StrCat(once ? "" : kClearScreenSequence,
                   terminal_size.ws_col > 0 ? WrapLines(screen, terminal_size.ws_col) : screen));
}

absl::Status StreamJsonRecords(const ClientConnection& connection) {
  grpc::ClientContext context;
  const auto stream = connection.control_stub().StreamIterationStats(&context, {});
  for (v1::IterationStats stats; stream->Read(&stats);) RETURN_IF_ERROR(PrintJsonLine(stats));
  return connection.ConvertSubscriptionStatus(stream->Finish());
}

}  // namespace

absl::Status RunStatsMonitor(const StatsMonitorOptions& options) {
  const ClientConnection connection(options.address, options.credentials);
  ASSIGN_OR_RETURN(const v1::GetServerStateResponse state,
                   connection.GetServerState(/*omit_requests=*/true));
  if (options.json) {
    return options.once ? PrintJsonLine(state.stats()) : StreamJsonRecords(connection);
  }

  StatsStreamReader reader(connection, state);
  for (auto redraw_time = SteadyClock::now();; redraw_time = SteadyClock::now() + kRedrawInterval) {
    RETURN_IF_ERROR(reader.WaitUntil(redraw_time));
    RETURN_IF_ERROR(DrawScreen(reader.FormatScreen(state.settings()), options.once));
    if (options.once) return absl::OkStatus();
  }
}

}  // namespace caravan
