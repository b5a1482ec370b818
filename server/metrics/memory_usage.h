#pragma once

#include <cstdint>

#include "model/parallel/sharded_model.h"

namespace caravan {

struct MemoryUsage {
  int64_t resident_bytes = 0;
  DeviceMemory device;
};

// Returns this process's current usage. Thread-safe.
MemoryUsage MeasureMemoryUsage(const ShardedModel& model);

}  // namespace caravan
