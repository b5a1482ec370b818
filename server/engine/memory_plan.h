#pragma once

// Divides memory among the weights, the activations and the tiers of the KV cache. Byte counts are
// summed over the shards.

#include <cstdint>

#include "absl/status/statusor.h"
#include "model/parallel/sharded_model.h"
#include "server/engine/engine_options.h"

namespace caravan {

// Rejects a model that is too large for the device, before any weight is read.
absl::Status CheckWeightsFit(int64_t weight_bytes, ShardedModel& model);

// `default_memory_fraction` of `available_bytes` applies if `options` sets no size.
absl::StatusOr<int> ComputeDeviceBlockCount(const EngineOptions& options,
                                            double default_memory_fraction, int64_t block_bytes,
                                            int64_t available_bytes);

absl::StatusOr<int> ComputeHostBlockCount(int64_t host_cache_bytes, int64_t block_bytes);

}  // namespace caravan
