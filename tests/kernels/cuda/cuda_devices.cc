#include <cstdlib>
#include <iostream>

#include "tests/kernels/cuda/first_gpu.h"
#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

// Without a GPU, exits with the code that CTest reports as a skip.
class GpuEnvironment final : public testing::Environment {
  void SetUp() override {
    const absl::Status status = FindGpus({}).status();
    if (status.ok()) return;
    std::cout << "There is no usable GPU: " << status.message() << "\n";
    std::exit(77);
  }
};

testing::Environment* const kGpuEnvironment =
    testing::AddGlobalTestEnvironment(new GpuEnvironment());

}  // namespace

// The GPU or the emulation, whichever is linked.
std::vector<DeviceVariant> GetDeviceVariants() {
  return {{.name = "Cuda", .create = [] { return OpenFirstGpu(); }, .rounds_to_bf16 = true}};
}

DeviceSet GetDeviceSetUnderTest() { return FindGpus({}).value(); }

}  // namespace caravan
