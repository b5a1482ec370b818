#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace caravan {

// Reports progress in the log. On a terminal it redraws one line; otherwise it logs a new line
// every 5 seconds. Not thread-safe.
class ProgressBar {
 public:
  // `total` and `num_completed` are displayed divided by `unit_size`, followed by `unit`.
  ProgressBar(std::string label, int64_t total, std::string unit, int64_t unit_size = 1);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Update(int64_t num_completed);

 private:
  void DrawLine();

  const std::string label_;
  const int64_t total_;
  const std::string unit_;
  const int64_t unit_size_;
  const bool is_terminal_;
  const absl::Time start_time_;
  absl::Time last_draw_time_;
  int64_t num_completed_ = 0;
};

}  // namespace caravan
