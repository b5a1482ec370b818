#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

namespace caravan::cuda {

// One NCCL communicator for each of the first `num_ranks` GPUs. Each rank calls from a dedicated
// thread. Graphs that captured its calls must be destroyed first.
class NcclGroup {
 public:
  // FAILED_PRECONDITION if NCCL is not installed, or its header was missing at build time.
  static absl::StatusOr<std::unique_ptr<NcclGroup>> ConnectRanks(int num_ranks);

  virtual ~NcclGroup() = default;

  // Sums `values` over all ranks, in place.
  virtual absl::Status AllReduce(int rank, float* values, size_t num_elements,
                                 cudaStream_t stream) = 0;
  // In place: `values` is [num_ranks][num_elements_per_rank].
  virtual absl::Status AllGather(int rank, float* values, size_t num_elements_per_rank,
                                 cudaStream_t stream) = 0;

  // After an error, the collectives in flight never finish.
  virtual absl::Status GetAsyncError(int rank) = 0;
};

}  // namespace caravan::cuda
