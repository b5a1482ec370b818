#pragma once

#include "kernels/cuda/cuda_device.h"

namespace caravan {

// Loads the CUDA module and calls its FindGpus, so that a program needs CUDA's libraries only if it
// uses a GPU. The module is the file that CARAVAN_CUDA_MODULE names, or else libcaravan_cuda.so
// beside the program or in ../lib/caravan.
//
// NOT_FOUND means that there is no GPU, and any other error that a GPU exists but is unusable.
absl::StatusOr<DeviceSet> LoadGpus(const CudaOptions& options);

}  // namespace caravan
