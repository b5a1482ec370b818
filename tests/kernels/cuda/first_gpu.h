#pragma once

#include <memory>
#include <string>

#include "kernels/cuda/cuda_device.h"
#include "tests/support/testing.h"

namespace caravan {

// Sets the emulation's compute capability, such as 89, while it exists. A GPU keeps its own.
class ScopedComputeCapability {
 public:
  explicit ScopedComputeCapability(int compute_capability)
      : major_("CARAVAN_EMULATED_MAJOR", std::to_string(compute_capability / 10)),
        minor_("CARAVAN_EMULATED_MINOR", std::to_string(compute_capability % 10)) {}

 private:
  const ScopedEnv major_;
  const ScopedEnv minor_;
};

inline std::unique_ptr<Device> OpenFirstGpu(const CudaOptions& options = {}) {
  return FindGpus(options).value().connect_shards(1).value()(0).value();
}

}  // namespace caravan
