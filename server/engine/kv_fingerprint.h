#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "model/checkpoint/checkpoint.h"
#include "server/engine/loaded_model.h"

namespace caravan {

// Covers the name, type, shape and data of every tensor. Returns hexadecimal digits.
std::string ComputeWeightsDigest(const Checkpoint& checkpoint, int num_threads);

struct KvProbeResult {
  std::string description;  // The fingerprint is its SHA-256.
  absl::Duration token_latency;
};

// Describes all that determines the bytes of the model's blocks. That includes the bytes that it
// computes for a short prompt, so call it before the first step: it overwrites block 0.
absl::StatusOr<KvProbeResult> ProbeKvCache(const LoadedModel& model, const ModelOptions& options,
                                           absl::string_view weights_digest);

}  // namespace caravan
