#pragma once

#include "absl/status/statusor.h"

namespace caravan::cpu {

struct PeakRates {
  double bytes_per_second = 0;            // The read bandwidth of main memory.
  double operations_per_second = 0;       // A multiply-add counts as two.
  double int8_operations_per_second = 0;  // With the instructions that multiply int4 weights.
};

// Returns the peak rates over five repetitions on all usable cores. Takes about one second, and
// allocates 1 GiB.
absl::StatusOr<PeakRates> MeasurePeakRates();

}  // namespace caravan::cpu
