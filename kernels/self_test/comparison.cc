#include <algorithm>
#include <cmath>
#include <span>

#include "base/status.h"
#include "kernels/self_test/self_test.h"

namespace caravan {
namespace {

// A single element's error may be this many times the bound on a row's RMS error.
constexpr double kElementToleranceFactor = 6;

struct RowError {
  double tolerance_ratio = 0;  // The error divided by the tolerance.
  int worst_column = 0;
};

RowError MeasureRowError(std::span<const float> actual, std::span<const float> expected,
                         double tolerance) {
  double sum_of_squares = 0;
  for (const double value : expected) sum_of_squares += value * value;
  const double rms = std::sqrt(sum_of_squares / expected.size());

  RowError row_error;
  double squared_error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    const double error = std::abs(actual[i] - expected[i]);
    const double tolerance_ratio = error / (kElementToleranceFactor * tolerance *
                                            std::max<double>(rms, std::abs(expected[i])));
    if (!std::isfinite(tolerance_ratio)) return {INFINITY, static_cast<int>(i)};
    if (tolerance_ratio > row_error.tolerance_ratio)
      row_error = {tolerance_ratio, static_cast<int>(i)};
    squared_error += error * error;
  }
  if (squared_error > 0) {
    row_error.tolerance_ratio =
        std::max(row_error.tolerance_ratio, std::sqrt(squared_error / sum_of_squares) / tolerance);
  }
  return row_error;
}

}  // namespace

absl::StatusOr<double> CompareSelfTestTraces(std::span<const OperationOutput> gpu_trace,
                                             std::span<const OperationOutput> cpu_trace) {
  double max_error_ratio = 0;
  for (size_t i = 0; i < cpu_trace.size(); ++i) {
    const int num_columns = cpu_trace[i].num_columns;
    for (size_t offset = 0; offset < cpu_trace[i].values.size(); offset += num_columns) {
      const auto actual = std::span(gpu_trace[i].values).subspan(offset, num_columns);
      const auto expected = std::span(cpu_trace[i].values).subspan(offset, num_columns);
      const RowError error = MeasureRowError(actual, expected, cpu_trace[i].tolerance);
      if (error.tolerance_ratio > 1) {
        return absl::InternalError(absl::StrFormat(
            "%s in the step \"%s\" returned %g on the GPU but %g on the CPU (row %d, column %d; "
            "relative tolerance %.2g)",
            gpu_trace[i].operation_name, gpu_trace[i].step_name, actual[error.worst_column],
            expected[error.worst_column], offset / num_columns, error.worst_column,
            cpu_trace[i].tolerance));
      }
      max_error_ratio = std::max(max_error_ratio, error.tolerance_ratio);
    }
  }
  return max_error_ratio;
}

}  // namespace caravan
