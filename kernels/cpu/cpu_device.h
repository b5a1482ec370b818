#pragma once

#include <memory>

#include "kernels/cpu/kernels.h"
#include "kernels/device.h"

namespace caravan {

// The device is batch-invariant: a token's results are bitwise identical for any batch composition,
// prefill chunking, block size and number of threads.
std::unique_ptr<Device> CreateCpuDevice(int num_threads,
                                        const cpu::Kernels& kernels = cpu::GetBestKernels());

// Divides `num_threads` equally among the shards. Results are bitwise identical only for equal
// numbers of shards.
DeviceSet GetCpuDevices(int num_threads);

}  // namespace caravan
