#pragma once

#include "base/status.h"
#include "kernels/self_test/self_test.h"
#include "tests/kernels/cuda/first_gpu.h"
#include "tests/support/testing.h"

namespace caravan {

// Matches the config of the tiny test model.
inline constexpr SelfTestConfig kSmallSelfTestConfig = {64, 2, DType::kBf16, DType::kBf16};

inline absl::StatusOr<double> RunSelfTestOnFirstGpu(const SelfTestConfig& config,
                                                    const CudaOptions& options = {}) {
  ASSIGN_OR_RETURN(const SelfTestTrace gpu_trace, RunSelfTestSteps(config, *OpenFirstGpu(options)));
  ASSIGN_OR_RETURN(const SelfTestTrace cpu_trace, ComputeSelfTestReference(config));
  return CompareSelfTestTraces(gpu_trace, cpu_trace);
}

}  // namespace caravan
