#pragma once

#include <cstdlib>
#include <string>

#include "server/engine/engine_options.h"
#include "tests/model/checkpoint/test_models.h"

namespace caravan {

inline constexpr int kTinyTokensPerBlock = 16;

// CARAVAN_TEST_DEVICE is cpu, cuda or emulated.
inline DeviceType GetTestDeviceType() {
  const std::string device = GetEnv("CARAVAN_TEST_DEVICE", "cpu");
  if (device == "emulated") setenv("CARAVAN_CUDA_MODULE", CARAVAN_EMULATED_MODULE, /*replace=*/0);
  return device == "cpu" ? DeviceType::kCpu : DeviceType::kCuda;
}

inline int GetTestShardCount() { return std::stoi(GetEnv("CARAVAN_TEST_SHARDS", "1")); }

// The tiny random model with a small KV pool. Its token ids 0 to 255 decode to those bytes.
// Speculation is off, so each step generates one token per sequence and tests can count steps.
inline EngineOptions MakeTinyOptions() {
  EngineOptions options = {.model = GetTinyModelDirectory(),
                           .device = GetTestDeviceType(),
                           .num_threads = 2,
                           .tensor_parallel_size = GetTestShardCount(),
                           .deterministic = true,
                           .enable_speculation = false,
                           .tokens_per_block = kTinyTokensPerBlock,
                           .num_kv_cache_blocks = 256};
  // The emulation takes seconds to warm up a GPU's default sizes.
  if (GetEnv("CARAVAN_TEST_DEVICE", "cpu") == "emulated") options.max_num_tokens = 512;
  return options;
}

}  // namespace caravan
