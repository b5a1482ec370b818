#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "scheduler/constraints/constraint.h"

namespace caravan {

// Called each time that a job has used kTimeSlice of CPU time. It may block, to give the core to
// other jobs. An error interrupts the job.
using YieldFunction = absl::FunctionRef<absl::Status()>;

inline constexpr absl::Duration kTimeSlice = absl::Milliseconds(2);

inline absl::Status ContinueWithoutYielding() { return absl::OkStatus(); }

// Limits the CPU time, heap memory and stack depth of calls into xgrammar, which has no limits of
// its own. The linker routes operator new through the meter, and third_party/xgrammar/checkpoints.h
// adds checkpoints to xgrammar's loops. Past a limit, either throws an exception that unwinds the
// call. Not thread-safe.
class ResourceMeter {
 public:
  // The meter charges the memory that its calls retain to `resize_charge`, which may be null.
  ResourceMeter(int64_t max_bytes, ChargeResizer resize_charge)
      : max_bytes_(max_bytes), resize_charge_(std::move(resize_charge)) {}

  // Runs `function`, and converts any exception to a status. After an error, the objects that
  // `function` was changing may only be destroyed.
  absl::Status RunFunction(absl::FunctionRef<void()> function, absl::Duration max_cpu_time,
                           YieldFunction yield);

  // Releases the part of the charge that exceeds num_bytes().
  void TrimCharge();

  // The bytes that the calls allocated, less those that they freed.
  int64_t num_bytes() const { return num_bytes_; }

 private:
  friend class MeteredCall;

  absl::Status ChargeAllocation(int64_t num_new_bytes);

  const int64_t max_bytes_;
  ChargeResizer resize_charge_;
  int64_t num_bytes_ = 0;
  int64_t num_charged_bytes_ = 0;
};

}  // namespace caravan
