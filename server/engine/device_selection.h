#pragma once

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "server/engine/engine_options.h"

namespace caravan {

// The values of the EngineOptions that are unset.
struct DeviceDefaults {
  int max_batch_size;
  int max_num_tokens;
  int max_prompt_chunk;
  double kv_cache_memory_fraction;
};

struct DeviceSelection {
  DeviceSet devices;
  DeviceDefaults defaults;
  bool is_gpu;
  int num_threads;
};

// For DeviceType::kAuto, prefers the GPU and logs the reason for the selection.
absl::StatusOr<DeviceSelection> SelectDevice(const EngineOptions& options);

}  // namespace caravan
