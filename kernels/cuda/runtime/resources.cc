#include "kernels/cuda/runtime/resources.h"

#include <algorithm>
#include <atomic>

namespace caravan::cuda {
namespace {

std::atomic<int64_t> pinned_bytes = 0;

}  // namespace

absl::Status CheckCuda(cudaError_t error, absl::string_view operation) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("CUDA: ", operation, ": ", cudaGetErrorString(error)));
}

absl::StatusOr<Stream> CreateStream() {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(
      CheckCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
  return Stream(stream);
}

absl::StatusOr<Event> CreateEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  RETURN_IF_ERROR(CheckCuda(cudaEventCreateWithFlags(&event, flags), "creating an event"));
  return Event(event);
}

int64_t PinnedBuffer::total_bytes() { return pinned_bytes; }

PinnedBuffer::~PinnedBuffer() { pinned_bytes -= capacity_bytes_; }

absl::Status PinnedBuffer::Reserve(size_t num_bytes) {
  if (num_bytes <= capacity_bytes_) return absl::OkStatus();
  // cudaFreeHost synchronizes the device, so the capacity grows geometrically.
  num_bytes = std::max(num_bytes, 2 * capacity_bytes_);
  void* memory = nullptr;
  RETURN_IF_ERROR(CheckCuda(cudaMallocHost(&memory, num_bytes),
                            absl::StrFormat("pinning %d bytes of host memory", num_bytes)));
  memory_.reset(memory);
  pinned_bytes += num_bytes - capacity_bytes_;
  capacity_bytes_ = num_bytes;
  return absl::OkStatus();
}

absl::StatusOr<void*> DeviceArena::AllocateBytes(size_t num_bytes) {
  void* memory = nullptr;
  const cudaError_t error = cudaMalloc(&memory, num_bytes);
  if (error == cudaErrorMemoryAllocation) {
    constexpr double kMiB = 1 << 20;
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RETURN_IF_ERROR(CheckCuda(cudaMemGetInfo(&free_bytes, &total_bytes), "querying free memory"));
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the GPU is out of memory: Caravan has allocated %.0f MiB and needs %.1f MiB more, but "
        "%.1f of %.0f MiB are free; reduce `max_num_tokens`",
        allocated_bytes_ / kMiB, num_bytes / kMiB, free_bytes / kMiB, total_bytes / kMiB));
  }
  RETURN_IF_ERROR(CheckCuda(error, absl::StrFormat("allocating %d bytes", num_bytes)));
  allocations_.emplace_back(memory);
  allocated_bytes_ += num_bytes;
  return memory;
}

}  // namespace caravan::cuda
