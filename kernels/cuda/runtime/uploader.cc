#include "kernels/cuda/runtime/uploader.h"

#include <algorithm>

#include "base/numbers.h"

namespace caravan::cuda {
namespace {

constexpr size_t kStagingBufferBytes = 32 << 20;
constexpr size_t kUploadTaskBytes = 256 << 10;
constexpr char kUploadOperation[] = "uploading weights";

}  // namespace

absl::Status Uploader::UploadRows(int num_rows, size_t row_bytes,
                                  absl::FunctionRef<void(int, void*)> write_row,
                                  void* destination) {
  const int rows_per_buffer = std::max<size_t>(1, kStagingBufferBytes / row_bytes);
  const int rows_per_task = std::max<size_t>(1, kUploadTaskBytes / row_bytes);
  for (int first_row = 0; first_row < num_rows; first_row += rows_per_buffer) {
    const int num_buffer_rows = std::min(rows_per_buffer, num_rows - first_row);
    ASSIGN_OR_RETURN(StagingBuffer* const buffer, AcquireBuffer(num_buffer_rows * row_bytes));
    auto* const staging_data = buffer->memory.data<std::byte>();
    thread_pool_.ParallelFor(CeilDiv(num_buffer_rows, rows_per_task), [&](int task_index, int) {
      const int end_row = std::min(num_buffer_rows, (task_index + 1) * rows_per_task);
      for (int row = task_index * rows_per_task; row < end_row; ++row) {
        write_row(first_row + row, staging_data + row * row_bytes);
      }
    });
    RETURN_IF_ERROR(CheckCuda(
        cudaMemcpyAsync(static_cast<std::byte*>(destination) + first_row * row_bytes, staging_data,
                        num_buffer_rows * row_bytes, cudaMemcpyHostToDevice, stream_),
        kUploadOperation));
    RETURN_IF_ERROR(
        CheckCuda(cudaEventRecord(buffer->transfer_event.get(), stream_), kUploadOperation));
  }
  return absl::OkStatus();
}

absl::StatusOr<Uploader::StagingBuffer*> Uploader::AcquireBuffer(size_t num_bytes) {
  StagingBuffer& buffer = buffers_[num_transfers_++ % buffers_.size()];
  if (buffer.transfer_event == nullptr) {
    ASSIGN_OR_RETURN(buffer.transfer_event, CreateEvent());
  }
  RETURN_IF_ERROR(CheckCuda(cudaEventSynchronize(buffer.transfer_event.get()), kUploadOperation));
  RETURN_IF_ERROR(buffer.memory.Reserve(num_bytes));
  return &buffer;
}

}  // namespace caravan::cuda
