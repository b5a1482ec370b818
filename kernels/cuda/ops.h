#pragma once

#include <memory>

#include "kernels/cuda/gemm/dispatcher.h"
#include "kernels/ops.h"

namespace caravan::cuda {

// The operations launch kernels on `stream`, for a CudaStepContext.
std::unique_ptr<Ops> CreateOps(cudaStream_t stream, int num_multiprocessors,
                               GemmDispatcher& dispatcher);

}  // namespace caravan::cuda
