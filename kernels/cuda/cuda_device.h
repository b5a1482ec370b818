#pragma once

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace caravan {

struct CudaOptions {
  // Makes the GEMMs batch-invariant. Every other operation always is, except an all-reduce among
  // more than two shards.
  bool deterministic = false;
  bool uses_graphs = true;
  int num_load_threads = 1;  // The total over all shards.
};

// Returns the visible GPUs before the first with a compute capability below 8.0. NOT_FOUND means
// that there is no GPU. Only the CUDA module defines FindGpus; a program calls LoadGpus in
// runtime/module_loader.h.
absl::StatusOr<DeviceSet> FindGpus(const CudaOptions& options);

}  // namespace caravan
