#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/model_shape.h"
#include "kernels/ops.h"
#include "kernels/quantization/quantized_matrix.h"
#include "kernels/step_executor.h"

namespace caravan {

struct DeviceProperties {
  std::string description;
  // Devices with different names may compute different keys and values, or lay them out
  // differently.
  std::string kernel_set_name;
  // The maximum number of steps that one executor may have submitted and not yet waited for.
  int max_steps_in_flight;
  // The number of samples to compute logits for at a time: enough to make that GEMM compute-bound.
  int max_logit_rows;
  // Up to about this many tokens, a step with 16-bit weights is memory-bound.
  int max_memory_bound_tokens;
  // Up to this many tokens, a token's result does not depend on its step's token count.
  int max_invariant_tokens = std::numeric_limits<int>::max();
};

// A device's allocations, excluding pageable host memory.
struct DeviceMemory {
  int64_t gpu_bytes = 0;
  int64_t pinned_bytes = 0;
};

// A gated matrix, for Ops::ApplyLinearSwiGlu, is loaded from the gate projection's rows followed by
// as many rows of the up projection. As a span, it has exactly those two parts.
enum class MatrixKind { kLinear, kGated };

// A CPU's threads or a GPU, with the memory of any number of models. One thread at a time may use
// the device and the objects that it creates. The device must outlive those objects.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceProperties& properties() const = 0;
  virtual Ops& ops() = 0;
  // Null unless the device is one of several shards.
  virtual Communicator* communicator() = 0;

  // Unlike the other methods, thread-safe after the model has loaded.
  virtual DeviceMemory GetMemoryUsage() const = 0;
  // Excludes allocated memory, even if it is not yet resident.
  virtual absl::StatusOr<int64_t> GetAvailableBytes() const = 0;

  // Concatenates the rows of `parts`, each [outputs, inputs], in the device's 16-bit format.
  virtual absl::StatusOr<Matrix> LoadMatrix(std::span<const TensorView> parts, MatrixKind kind) = 0;
  virtual absl::StatusOr<Matrix> LoadMatrix(const QuantizedMatrix& matrix, MatrixKind kind) = 0;
  virtual absl::StatusOr<Vector> LoadVector(const TensorView& vector) = 0;

  virtual absl::StatusOr<Fp32Tensor> AllocateFp32Tensor(int num_rows, int num_columns) = 0;
  virtual absl::StatusOr<GemmInput> AllocateGemmInput(int num_rows, int num_columns) = 0;

  // Copies the rows to the host, without padding. No step may be in flight.
  virtual absl::StatusOr<std::vector<float>> CopyToHost(Fp32Tensor values) = 0;
  virtual absl::StatusOr<std::vector<float>> CopyToHost(GemmInput values) = 0;

  virtual int64_t GetKvBlockBytes(const ModelShape& shape) const = 0;
  // Allocates the host tier only. KvPool::AllocateDeviceTier allocates the device's blocks.
  virtual absl::StatusOr<std::unique_ptr<KvPool>> CreateKvPool(const ModelShape& shape) = 0;
  virtual absl::StatusOr<std::unique_ptr<StepExecutor>> CreateExecutor(const ModelShape& shape) = 0;
};

// Opens one shard's device, and may be called again for the same shard. The factory binds the
// calling thread, which must then be the device's only user, unless there is only one shard.
using DeviceFactory = std::function<absl::StatusOr<std::unique_ptr<Device>>(int shard_index)>;

// The available devices of one type.
struct DeviceSet {
  int max_shards;
  std::string description;  // Such as "2 GPUs".
  // Connects `num_shards` devices for collectives.
  std::function<absl::StatusOr<DeviceFactory>(int num_shards)> connect_shards;
};

}  // namespace caravan
