#include "scheduler/constraints/resource_meter.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <ctime>
#include <exception>
#include <utility>

#include "base/clock.h"
#include "base/status.h"

namespace caravan {

// Declared in third_party/xgrammar/checkpoints.h.
__thread int checkpoint_countdown __attribute__((tls_model("initial-exec"))) = 0;

namespace {

constexpr int kCheckpointsPerCheck = 1024;
constexpr int kCheckpointsPerAllocation = 8;
// The stack that a recursion may use between two checks, and while it unwinds.
constexpr size_t kStackMarginBytes = 1 << 20;
constexpr int64_t kMinChargeStepBytes = 32 << 10;

// It has no base class, so that xgrammar's handlers for std::exception do not catch it.
struct Interruption {};

absl::Duration GetThreadCpuTime() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

uintptr_t FindStackLimit() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  void* lowest_address = nullptr;
  size_t stack_bytes = 0;
  pthread_attr_getstack(&attributes, &lowest_address, &stack_bytes);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(lowest_address) + std::min(kStackMarginBytes, stack_bytes / 2);
}

}  // namespace

// The state of the ResourceMeter::RunFunction call that is in progress on a thread.
class MeteredCall {
 public:
  static inline constinit thread_local MeteredCall* current = nullptr;

  MeteredCall(ResourceMeter& meter, absl::Duration max_cpu_time, YieldFunction yield)
      : meter_(meter), max_cpu_time_(max_cpu_time), yield_(yield) {}

  absl::Status& status() { return status_; }

  void CheckLimits() {
    ThrowUnlessOk([&] { return CheckTimeAndStack(); });
  }

  void ReserveAllocation(size_t num_bytes) {
    const int64_t num_new_bytes = std::min<size_t>(num_bytes, meter_.max_bytes_ + 1);
    if (meter_.num_bytes_ + num_new_bytes > meter_.num_charged_bytes_) {
      ThrowUnlessOk([&] { return meter_.ChargeAllocation(num_new_bytes); });
    }
    checkpoint_countdown -= kCheckpointsPerAllocation;
    if (checkpoint_countdown >= 0) return;
    checkpoint_countdown = kCheckpointsPerCheck;
    CheckLimits();
  }

  void RecordAllocation(void* block) { meter_.num_bytes_ += malloc_usable_size(block); }
  void RecordDeallocation(void* block) { meter_.num_bytes_ -= malloc_usable_size(block); }

 private:
  // The allocations of `check` are not metered.
  void ThrowUnlessOk(absl::FunctionRef<absl::Status()> check) {
    if (std::uncaught_exceptions() > 0) return;
    current = nullptr;
    if (status_.ok()) status_ = check();
    current = this;
    if (!status_.ok()) throw Interruption();
  }

  absl::Status CheckTimeAndStack() {
    static thread_local const uintptr_t stack_limit = FindStackLimit();
    if (reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) < stack_limit) {
      return InvalidArgument("the grammar's rules are nested too deeply for the thread's stack");
    }
    // Reading the CPU clock is a system call, and it advances no faster than the monotonic clock.
    if (GetMonotonicTime() < next_check_time_) return absl::OkStatus();
    const absl::Duration cpu_time = GetThreadCpuTime() - start_cpu_time_;
    if (cpu_time > max_cpu_time_) {
      return InvalidArgument("the grammar exceeds the CPU time limit of %s",
                             absl::FormatDuration(max_cpu_time_));
    }
    if (cpu_time >= slice_end_) {
      RETURN_IF_ERROR(yield_());
      slice_end_ = cpu_time + kTimeSlice;
    }
    next_check_time_ = GetMonotonicTime() + (slice_end_ - cpu_time);
    return absl::OkStatus();
  }

  ResourceMeter& meter_;
  const absl::Duration max_cpu_time_;
  const YieldFunction yield_;
  const absl::Duration start_cpu_time_ = GetThreadCpuTime();
  absl::Duration slice_end_ = kTimeSlice;
  absl::Time next_check_time_ = GetMonotonicTime() + kTimeSlice;
  absl::Status status_;
};

void CheckResourceLimits() {
  checkpoint_countdown = kCheckpointsPerCheck;
  if (MeteredCall::current != nullptr) MeteredCall::current->CheckLimits();
}

absl::Status ResourceMeter::RunFunction(absl::FunctionRef<void()> function,
                                        absl::Duration max_cpu_time, YieldFunction yield) {
  MeteredCall call(*this, max_cpu_time, yield);
  MeteredCall::current = &call;
  try {
    function();
  } catch (const Interruption&) {
    MeteredCall::current = nullptr;
  } catch (const std::exception& error) {
    MeteredCall::current = nullptr;
    call.status().Update(
        absl::InternalError(absl::StrFormat("xgrammar failed: %.256s", error.what())));
  }
  MeteredCall::current = nullptr;
  return call.status();
}

absl::Status ResourceMeter::ChargeAllocation(int64_t num_new_bytes) {
  const int64_t num_bytes = num_bytes_ + num_new_bytes;
  if (num_bytes > max_bytes_) {
    return InvalidArgument("the grammar exceeds the memory limit of %d bytes", max_bytes_);
  }
  const int64_t num_charged_bytes =
      std::min(num_bytes + num_bytes / 8 + kMinChargeStepBytes, max_bytes_);
  if (resize_charge_) RETURN_IF_ERROR(resize_charge_(num_charged_bytes));
  num_charged_bytes_ = num_charged_bytes;
  return absl::OkStatus();
}

void ResourceMeter::TrimCharge() {
  num_charged_bytes_ = std::clamp<int64_t>(num_bytes_, 0, num_charged_bytes_);
  if (resize_charge_) resize_charge_(num_charged_bytes_).IgnoreError();  // Shrinking cannot fail.
}

// The linker's --wrap option redirects operator new and operator delete to the Wrap functions, and
// gives the originals the names of the Real functions.

void* RealNew(size_t num_bytes) asm("__real__Znwm");
void RealDelete(void* block) noexcept asm("__real__ZdlPv");
void RealSizedDelete(void* block, size_t num_bytes) noexcept asm("__real__ZdlPvm");
void* WrapNew(size_t num_bytes) asm("__wrap__Znwm");
void WrapDelete(void* block) noexcept asm("__wrap__ZdlPv");
void WrapSizedDelete(void* block, size_t num_bytes) noexcept asm("__wrap__ZdlPvm");

void* WrapNew(size_t num_bytes) {
  MeteredCall* const call = MeteredCall::current;
  if (call == nullptr) return RealNew(num_bytes);
  call->ReserveAllocation(num_bytes);
  void* const block = RealNew(num_bytes);
  call->RecordAllocation(block);
  return block;
}

void WrapDelete(void* block) noexcept {
  if (MeteredCall::current != nullptr) MeteredCall::current->RecordDeallocation(block);
  RealDelete(block);
}

void WrapSizedDelete(void* block, size_t num_bytes) noexcept {
  if (MeteredCall::current != nullptr) MeteredCall::current->RecordDeallocation(block);
  RealSizedDelete(block, num_bytes);
}

}  // namespace caravan
