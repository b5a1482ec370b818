#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "server/chat/template/limits.h"

namespace caravan::jinja {

// Any operation can exceed a limit, so this library reports errors with exceptions internally.
// template.cc converts each exception to an absl::Status.
class TemplateError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void ThrowError(const absl::FormatSpec<Args...>& format,
                                                       const Args&... args) {
  throw TemplateError(absl::StrFormat(format, args...));
}

// The resources of one compilation or rendering: an arena, a step budget and a depth limit. The
// arena frees memory only on destruction, so values need no reference counts and may form cycles.
class Sandbox {
 public:
  class DepthGuard {
   public:
    explicit DepthGuard(Sandbox& sandbox) : sandbox_(sandbox) {
      if (sandbox.depth_ == sandbox.limits_.max_depth) sandbox.ThrowDepthError();
      sandbox.ChargeSteps(1);
      ++sandbox.depth_;
    }
    DepthGuard(const DepthGuard&) = delete;
    DepthGuard& operator=(const DepthGuard&) = delete;
    ~DepthGuard() { --sandbox_.depth_; }

   private:
    Sandbox& sandbox_;
  };

  explicit Sandbox(const Limits& limits, ReserveMemoryCallback reserve_memory = nullptr,
                   absl::Time wall_time = {})
      : limits_(limits), reserve_memory_(std::move(reserve_memory)), wall_time_(wall_time) {}

  // Returns uninitialized storage for `count` elements.
  template <typename T>
  T* AllocateArray(size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    return static_cast<T*>(AllocateBytes(count * sizeof(T)));
  }

  template <typename T>
  T* CreateObject(const T& value) {
    return std::construct_at(AllocateArray<T>(1), value);
  }

  // Counts `num_bytes` against the memory limit. Call before an allocation outside the arena.
  void ReserveBytes(size_t num_bytes);

  void ChargeSteps(int64_t num_steps) {
    step_count_ += num_steps;
    if (step_count_ > limits_.max_steps) ThrowStepError();
  }

  // Charges for a copy, a comparison or a search of `num_bytes`.
  void ChargeBytes(size_t num_bytes) { ChargeSteps(1 + num_bytes / kBytesPerStep); }

  const Limits& limits() const { return limits_; }
  absl::Time wall_time() const { return wall_time_; }

  // The last result of `reserve_memory`.
  const absl::Status& reservation_status() const { return reservation_status_; }

  // The source line that is being processed, for error messages. 0 before the first line.
  int line() const { return line_; }
  void set_line(int line) { line_ = line; }

 private:
  static constexpr size_t kAlignment = alignof(std::max_align_t);
  static constexpr size_t kBytesPerStep = 16;

  void* AllocateBytes(size_t num_bytes);
  void AddBlock(size_t min_bytes);
  [[noreturn]] void ThrowDepthError() const;
  [[noreturn]] void ThrowStepError() const;

  const Limits limits_;
  const ReserveMemoryCallback reserve_memory_;
  const absl::Time wall_time_;
  std::vector<std::unique_ptr<std::byte[]>> blocks_;
  std::span<std::byte> free_bytes_;  // The unused end of the last block.
  size_t total_bytes_ = 0;
  absl::Status reservation_status_;
  int64_t step_count_ = 0;
  int depth_ = 0;
  int line_ = 0;
};

// A growable array in a sandbox's arena. A span of the elements stays readable after the vector
// grows or is destroyed.
template <typename T>
class ArenaVector {
 public:
  explicit ArenaVector(Sandbox& sandbox, size_t capacity = 0)
      : sandbox_(&sandbox), data_(sandbox.AllocateArray<T>(capacity)), capacity_(capacity) {}

  void Append(const T& element) {
    if (size_ == capacity_) {
      capacity_ = std::max<size_t>(4, 2 * capacity_);
      T* const data = sandbox_->AllocateArray<T>(capacity_);
      std::uninitialized_copy_n(data_, size_, data);
      data_ = data;
    }
    std::construct_at(data_ + size_++, element);
  }

  void AppendRange(std::span<const T> elements) {
    for (const T& element : elements) Append(element);
  }

  void Clear() { size_ = 0; }

  std::span<T> span() const { return {data_, size_}; }
  size_t size() const { return size_; }

 private:
  Sandbox* sandbox_;
  T* data_;
  size_t capacity_;
  size_t size_ = 0;
};

}  // namespace caravan::jinja
