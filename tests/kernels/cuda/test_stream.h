#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cuda/runtime/resources.h"
#include "tests/support/testing.h"

namespace caravan::cuda {

// A stream and memory for small kernels, on the GPU or the emulation, whichever is linked.
class TestStream {
 public:
  cudaStream_t get() const { return stream_.get(); }

  absl::Status SynchronizeStream() const {
    return CheckCuda(cudaStreamSynchronize(get()), "running a test kernel");
  }

  template <typename T>
  T* AllocateArray(size_t num_elements) {
    return arena_.Allocate<T>(num_elements).value();
  }

  template <typename T>
  T* UploadVector(const std::vector<T>& values) {
    T* const data = AllocateArray<T>(values.size());
    const size_t num_bytes = values.size() * sizeof(T);
    EXPECT_OK(pinned_buffer_.Reserve(num_bytes));
    std::ranges::copy(values, pinned_buffer_.data<T>());
    CopyAndWait(data, pinned_buffer_.data<T>(), num_bytes, cudaMemcpyHostToDevice);
    return data;
  }

  template <typename T>
  std::vector<T> DownloadVector(const T* data, size_t num_elements) {
    EXPECT_OK(pinned_buffer_.Reserve(num_elements * sizeof(T)));
    CopyAndWait(pinned_buffer_.data<T>(), data, num_elements * sizeof(T), cudaMemcpyDeviceToHost);
    return {pinned_buffer_.data<T>(), pinned_buffer_.data<T>() + num_elements};
  }

 private:
  void CopyAndWait(void* destination, const void* source, size_t num_bytes,
                   cudaMemcpyKind kind) const {
    EXPECT_EQ(cudaMemcpyAsync(destination, source, num_bytes, kind, get()), cudaSuccess);
    EXPECT_OK(SynchronizeStream());
  }

  DeviceArena arena_;
  PinnedBuffer pinned_buffer_;
  const Stream stream_ = CreateStream().value();
};

}  // namespace caravan::cuda
