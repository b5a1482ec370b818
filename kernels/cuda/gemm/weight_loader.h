#pragma once

#include <span>

#include "kernels/cuda/gemm/dispatcher.h"
#include "kernels/cuda/runtime/uploader.h"
#include "kernels/device.h"

namespace caravan::cuda {

// Packs weight matrices as weight_layout.h describes, and uploads them.
class WeightLoader {
 public:
  WeightLoader(cudaStream_t stream, DeviceArena& arena, Uploader& uploader,
               GemmDispatcher& dispatcher)
      : stream_(stream), arena_(arena), uploader_(uploader), dispatcher_(dispatcher) {}

  // As Device::LoadMatrix.
  absl::StatusOr<Matrix> LoadMatrix(std::span<const TensorView> parts, MatrixKind kind);
  absl::StatusOr<Matrix> LoadMatrix(const QuantizedMatrix& source, MatrixKind kind);

 private:
  // Uploads an array with a row for each output, which `pack_row` writes, and pads it with zeros.
  template <typename Element>
  absl::StatusOr<Element*> UploadArray(const QuantizedMatrix& source, const WeightFormat& format,
                                       size_t row_length, auto pack_row);

  cudaStream_t stream_;
  DeviceArena& arena_;
  Uploader& uploader_;
  GemmDispatcher& dispatcher_;
};

}  // namespace caravan::cuda
