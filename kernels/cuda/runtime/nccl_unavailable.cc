// Replaces nccl_group.cc where the build finds no nccl.h.

#include "kernels/cuda/runtime/nccl_group.h"

namespace caravan::cuda {

absl::StatusOr<std::unique_ptr<NcclGroup>> NcclGroup::ConnectRanks(int /*num_ranks*/) {
  return absl::FailedPreconditionError(
      "several GPUs need NCCL, but this build did not find nccl.h; install NCCL's headers and "
      "build again");
}

}  // namespace caravan::cuda
