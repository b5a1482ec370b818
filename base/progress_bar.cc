#include "base/progress_bar.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/logging.h"
#include "base/text.h"

namespace caravan {

ProgressBar::ProgressBar(std::string label, int64_t total, std::string unit, int64_t unit_size)
    : label_(std::move(label)),
      total_(total),
      unit_(std::move(unit)),
      unit_size_(unit_size),
      is_terminal_(IsLogInteractive()),
      start_time_(GetMonotonicTime()),
      last_draw_time_(start_time_) {
  if (is_terminal_) DrawLine();
}

ProgressBar::~ProgressBar() {
  DrawLine();
  if (!is_terminal_) return;
  WriteTerminalText("\n");
  FlushLog();  // Standard output may be the same terminal.
}

void ProgressBar::Update(int64_t num_completed) {
  num_completed_ = num_completed;
  const absl::Duration interval = is_terminal_ ? absl::Milliseconds(100) : absl::Seconds(5);
  if (GetMonotonicTime() - last_draw_time_ >= interval) DrawLine();
}

void ProgressBar::DrawLine() {
  constexpr int kBarWidth = 24;
  last_draw_time_ = GetMonotonicTime();
  const double fraction =
      total_ > 0
          ? std::clamp(static_cast<double>(num_completed_) / static_cast<double>(total_), 0.0, 1.0)
          : 0;
  const std::string progress =
      total_ > 0 ? absl::StrFormat("[%-*s] %3d%%  %d/%d", kBarWidth,
                                   std::string(static_cast<size_t>(fraction * kBarWidth), '#'),
                                   static_cast<int>(fraction * 100), num_completed_ / unit_size_,
                                   total_ / unit_size_)
                 : absl::StrFormat("%d", num_completed_ / unit_size_);
  const std::string line = absl::StrFormat("%s %s %s  %.0f s", label_, progress, unit_,
                                           absl::ToDoubleSeconds(last_draw_time_ - start_time_));
  if (is_terminal_) {
    WriteTerminalText(absl::StrFormat("\r%s\033[K", EscapeControlCharacters(line)));
  } else {
    LogWithFields(LogLevel::kInfo, line, {});
  }
}

}  // namespace caravan
