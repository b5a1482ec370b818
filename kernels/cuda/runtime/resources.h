#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/status.h"

// Statuses and ownership for the CUDA runtime.

namespace caravan::cuda {

// The error message includes `operation`.
absl::Status CheckCuda(cudaError_t error, absl::string_view operation);

// Releasing fails only on a device that has already reported a fault.
template <auto kRelease>
struct HandleDeleter {
  void operator()(auto* handle) const { static_cast<void>(kRelease(handle)); }
};

template <typename Handle, auto kRelease>
using UniqueHandle = std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<kRelease>>;

using Stream = UniqueHandle<cudaStream_t, cudaStreamDestroy>;
using Event = UniqueHandle<cudaEvent_t, cudaEventDestroy>;

absl::StatusOr<Stream> CreateStream();
absl::StatusOr<Event> CreateEvent(unsigned flags = cudaEventDisableTiming);

// Host memory that copies and kernels can use at the same address.
class PinnedBuffer {
 public:
  // The total size of all PinnedBuffers in the process.
  static int64_t total_bytes();

  PinnedBuffer() = default;
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer();

  // May reallocate and discard the contents, so no device work may be using the buffer.
  absl::Status Reserve(size_t num_bytes);

  template <typename T>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  UniqueHandle<void*, cudaFreeHost> memory_;
  size_t capacity_bytes_ = 0;
};

// Device memory, uninitialized, aligned to 256 bytes and freed all at once.
class DeviceArena {
 public:
  int64_t allocated_bytes() const { return allocated_bytes_; }

  template <typename T>
  absl::StatusOr<T*> Allocate(size_t num_elements) {
    ASSIGN_OR_RETURN(void* const memory, AllocateBytes(num_elements * sizeof(T)));
    return static_cast<T*>(memory);
  }

  // The memory is zeroed asynchronously on `stream`.
  template <typename T>
  absl::StatusOr<T*> AllocateZeros(size_t num_elements, cudaStream_t stream) {
    ASSIGN_OR_RETURN(T* const memory, Allocate<T>(num_elements));
    RETURN_IF_ERROR(CheckCuda(cudaMemsetAsync(memory, 0, num_elements * sizeof(T), stream),
                              absl::StrFormat("zeroing %d bytes", num_elements * sizeof(T))));
    return memory;
  }

 private:
  absl::StatusOr<void*> AllocateBytes(size_t num_bytes);

  std::vector<UniqueHandle<void*, cudaFree>> allocations_;
  int64_t allocated_bytes_ = 0;
};

}  // namespace caravan::cuda
