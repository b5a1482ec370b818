#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "kernels/shard.h"

// The start-up self-test of a device: a tiny random model runs through every path that serving
// uses, and the output of each operation is compared with the CPU's.

namespace caravan {

// The served model's parameters that select the kernels. The tiny model uses the same values.
struct SelfTestConfig {
  int head_size;
  int group_size;      // Query heads for each KV head.
  DType weight_dtype;  // kBf16, kInt8, kInt4 or kFp8.
  DType kv_dtype;
  int num_rope_pairs = head_size / 2;
  bool has_adapters = false;
};

struct OperationOutput {
  std::string step_name;
  std::string operation_name;
  int num_columns;
  std::vector<float> values;
  // The bound on each row's error, relative to the row's RMS. 0 requires equal values.
  double tolerance;
};

using SelfTestTrace = std::vector<OperationOutput>;

// `device` should be dedicated to the self-test, since it never frees the tiny model's memory. All
// shards must call this concurrently, and each gets the trace of a single device.
//
// If set, `check_trace` receives the trace after each step, and its error ends the run. That
// requires a single shard.
using SelfTestTraceCheck = std::function<absl::Status(const SelfTestTrace&)>;
absl::StatusOr<SelfTestTrace> RunSelfTestSteps(const SelfTestConfig& config, Device& device,
                                               Shard shard = {},
                                               const SelfTestTraceCheck& check_trace = nullptr);

// The trace of the CPU with 16-bit weights and activations, whatever `config.weight_dtype` is.
absl::StatusOr<SelfTestTrace> ComputeSelfTestReference(const SelfTestConfig& config);

// Returns the largest error as a fraction of its tolerance. If an error exceeds its tolerance, the
// status names the first such operation and its GPU and CPU values.
absl::StatusOr<double> CompareSelfTestTraces(std::span<const OperationOutput> gpu_trace,
                                             std::span<const OperationOutput> cpu_trace);

}  // namespace caravan
