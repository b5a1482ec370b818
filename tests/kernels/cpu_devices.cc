#include <algorithm>

#include "absl/strings/str_replace.h"
#include "hwy/targets.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/device_harness.h"

namespace caravan {

// Returns the CPU back end for every Highway target that this CPU supports.
std::vector<DeviceVariant> GetDeviceVariants() {
  std::vector<DeviceVariant> variants;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const cpu::Extension extension :
         {cpu::Extension::kBf16, cpu::Extension::kDotProduct, cpu::Extension::kNone}) {
      const cpu::Kernels& kernels = cpu::GetBestKernels(extension);
      const std::string name = absl::StrReplaceAll(kernels.name(), {{"-", ""}, {" ", "_"}});
      if (std::ranges::count(variants, name, &DeviceVariant::name) > 0) continue;
      variants.push_back({.name = name,
                          .create = [&kernels] { return CreateCpuDevice(2, kernels); },
                          .uses_int16_gemm = kernels.uses_int16_gemm()});
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  return variants;
}

DeviceSet GetDeviceSetUnderTest() { return GetCpuDevices(4); }

}  // namespace caravan
