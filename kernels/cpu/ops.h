#pragma once

#include <memory>

#include "kernels/cpu/gemm/linear.h"
#include "kernels/cpu/runtime/compute_context.h"
#include "kernels/ops.h"

namespace caravan::cpu {

// The operations run synchronously, for a CpuStepContext.
std::unique_ptr<Ops> CreateOps(ComputeContext compute_context, LinearRunner& linear_runner);

}  // namespace caravan::cpu
