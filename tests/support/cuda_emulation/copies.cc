// The CUDA runtime's copies and fills.

#include <cstring>

#include "tests/support/cuda_emulation/emulation.h"

namespace caravan::emulation {
namespace {

bool AreDeviceRows(const void* start_address, size_t pitch, size_t width, size_t height) {
  return width <= pitch &&
         (height == 0 || IsDeviceMemory(start_address, (height - 1) * pitch + width));
}

void CopyRows(void* destination, size_t destination_pitch, const void* source, size_t source_pitch,
              size_t width, size_t height) {
  for (size_t row = 0; row < height; ++row) {
    std::memcpy(static_cast<std::byte*>(destination) + row * destination_pitch,
                static_cast<const std::byte*>(source) + row * source_pitch, width);
  }
}

}  // namespace
}  // namespace caravan::emulation

using namespace caravan::emulation;  // NOLINT(google-build-using-namespace): a global C API.

cudaError_t cudaMemsetAsync(void* destination, int value, size_t num_bytes, cudaStream_t stream) {
  if (!IsDeviceMemory(destination, num_bytes)) return cudaErrorInvalidValue;
  return EnqueueOperation(stream, [=] { std::memset(destination, value, num_bytes); });
}

// Host memory must be pinned, since a copy of pageable memory blocks the host on a GPU.
cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t num_bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  if (!(kind == cudaMemcpyDeviceToHost ? IsPinnedMemory : IsDeviceMemory)(destination, num_bytes) ||
      !(kind == cudaMemcpyHostToDevice ? IsPinnedMemory : IsDeviceMemory)(source, num_bytes)) {
    return cudaErrorInvalidValue;
  }
  if (kind == cudaMemcpyDeviceToDevice && IsCorrupted("copy")) num_bytes /= 2;
  return EnqueueOperation(stream, [=] { std::memcpy(destination, source, num_bytes); });
}

cudaError_t cudaMemcpy2DAsync(void* destination, size_t destination_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToDevice ||
      !AreDeviceRows(destination, destination_pitch, width, height) ||
      !AreDeviceRows(source, source_pitch, width, height)) {
    return cudaErrorInvalidValue;
  }
  return EnqueueOperation(stream, [=] {
    CopyRows(destination, destination_pitch, source, source_pitch, width, height);
  });
}

// As in CUDA, this does not wait for non-blocking streams.
cudaError_t cudaMemcpy2D(void* destination, size_t destination_pitch, const void* source,
                         size_t source_pitch, size_t width, size_t height, cudaMemcpyKind kind) {
  if (kind != cudaMemcpyDeviceToHost || width > destination_pitch ||
      !AreDeviceRows(source, source_pitch, width, height)) {
    return cudaErrorInvalidValue;
  }
  CopyRows(destination, destination_pitch, source, source_pitch, width, height);
  return cudaSuccess;
}
