#pragma once

#include <array>

#include "base/dtype.h"
#include "base/thread_pool.h"
#include "kernels/cuda/runtime/resources.h"

namespace caravan::cuda {

// Copies tensors to the device through two pinned staging buffers: several threads fill one
// buffer, which faults in the checkpoint's pages, while the second buffer is transferred.
class Uploader {
 public:
  Uploader(cudaStream_t stream, int num_threads) : stream_(stream), thread_pool_(num_threads) {}

  // Several threads call `write_row`, once for each row, before this returns. Later work on the
  // stream can read the rows at `destination`.
  absl::Status UploadRows(int num_rows, size_t row_bytes,
                          absl::FunctionRef<void(int row, void* output)> write_row,
                          void* destination);

  // Converts to Bf16 or float.
  template <typename Element>
  absl::Status UploadTensor(const TensorView& tensor, Element* destination) {
    const auto write_row = [&](int row, void* output) {
      tensor.ReadRow(row, static_cast<Element*>(output));
    };
    return UploadRows(tensor.num_rows, tensor.num_columns * sizeof(Element), write_row,
                      destination);
  }

 private:
  struct StagingBuffer {
    PinnedBuffer memory;
    Event transfer_event;
  };

  absl::StatusOr<StagingBuffer*> AcquireBuffer(size_t num_bytes);

  cudaStream_t stream_;
  ThreadPool thread_pool_;
  std::array<StagingBuffer, 2> buffers_;
  size_t num_transfers_ = 0;
};

}  // namespace caravan::cuda
