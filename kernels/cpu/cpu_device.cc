#include "kernels/cpu/cpu_device.h"

#include <algorithm>
#include <ranges>

#include "base/status.h"
#include "base/system_limits.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/gemm/packing.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/runtime/communicator.h"
#include "kernels/cpu/runtime/numa.h"

namespace caravan {
namespace cpu {
namespace {

class CpuCommunicator final : public Communicator {
 public:
  CpuCommunicator(std::shared_ptr<SharedMemoryCommunicator> group, int shard_index,
                  ThreadPool& thread_pool)
      : group_(std::move(group)), shard_index_(shard_index), thread_pool_(thread_pool) {}

  void AllReduce(StepContext& /*step*/, Fp32Tensor values) override {
    group_->AllReduce(shard_index_, values, thread_pool_);
  }

  void AllGather(StepContext& /*step*/, Fp32Tensor input, Fp32Tensor output) override {
    group_->AllGather(shard_index_, input, output, thread_pool_);
  }

 private:
  const std::shared_ptr<SharedMemoryCommunicator> group_;
  const int shard_index_;
  ThreadPool& thread_pool_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(int num_threads, const Kernels& kernels, Shard shard = {},
            std::shared_ptr<SharedMemoryCommunicator> group = nullptr)
      : kernels_(kernels),
        shard_(shard),
        thread_pool_(num_threads),
        properties_{.description = absl::StrFormat("CPU, %s, %d thread%s", kernels.name(),
                                                   num_threads, num_threads == 1 ? "" : "s"),
                    .kernel_set_name = kernels.name(),
                    .max_steps_in_flight = 1,
                    .max_logit_rows = kMaxLogitRows,
                    .max_memory_bound_tokens = kernels.operand_bytes() == sizeof(Bf16) ? 16 : 6},
        communicator_(std::move(group), shard.shard_index, thread_pool_),
        ops_(CreateOps(compute_context(), linear_runner_)) {}

  const DeviceProperties& properties() const override { return properties_; }
  Ops& ops() override { return *ops_; }
  Communicator* communicator() override { return shard_.num_shards > 1 ? &communicator_ : nullptr; }

  DeviceMemory GetMemoryUsage() const override { return {}; }

  absl::StatusOr<int64_t> GetAvailableBytes() const override {
    ASSIGN_OR_RETURN(const int64_t available_bytes, GetAvailableMemoryBytes());
    return std::max<int64_t>(0, available_bytes / shard_.num_shards - uncommitted_bytes_ -
                                    linear_runner_.GetMaxBufferBytes(kernels_, max_input_rows_));
  }

  absl::StatusOr<Matrix> LoadMatrix(std::span<const TensorView> parts, MatrixKind kind) override {
    return RegisterWeights(PackMatrix(compute_context(), parts, kind, arena_));
  }

  absl::StatusOr<Matrix> LoadMatrix(const QuantizedMatrix& matrix, MatrixKind kind) override {
    return RegisterWeights(PackMatrix(compute_context(), matrix, kind, arena_));
  }

  absl::StatusOr<Vector> LoadVector(const TensorView& vector) override {
    ASSIGN_OR_RETURN(float* const data, arena_.Allocate<float>(PadToPanels(vector.num_columns)));
    vector.ReadRow(0, data);
    return Vector{data};
  }

  absl::StatusOr<Fp32Tensor> AllocateFp32Tensor(int num_rows, int num_columns) override {
    ASSIGN_OR_RETURN(const Tensor<void> tensor,
                     AllocateTensor(num_rows, num_columns, sizeof(float)));
    return tensor.Cast<float>();
  }

  absl::StatusOr<GemmInput> AllocateGemmInput(int num_rows, int num_columns) override {
    max_input_rows_ = std::max(max_input_rows_, num_rows);
    return AllocateTensor(num_rows, num_columns, kernels_.operand_bytes());
  }

  absl::StatusOr<std::vector<float>> CopyToHost(Fp32Tensor values) override {
    return ReadTensor(values, std::identity());
  }

  absl::StatusOr<std::vector<float>> CopyToHost(GemmInput values) override {
    if (kernels_.operand_bytes() == sizeof(float)) return CopyToHost(values.Cast<float>());
    return ReadTensor(values.Cast<Bf16>(), FromBf16);
  }

  int64_t GetKvBlockBytes(const ModelShape& shape) const override {
    return PagedKvPool::GetBlockBytes(kernels_, shape);
  }

  absl::StatusOr<std::unique_ptr<KvPool>> CreateKvPool(const ModelShape& shape) override {
    return std::make_unique<PagedKvPool>(kernels_, shape, arena_, uncommitted_bytes_);
  }

  absl::StatusOr<std::unique_ptr<StepExecutor>> CreateExecutor(const ModelShape& shape) override {
    auto executor = std::make_unique<CpuExecutor>(compute_context(), shape);
    RETURN_IF_ERROR(executor->AllocateScratch(arena_));
    ASSIGN_OR_RETURN(const int64_t adapter_bytes, executor->AllocateAdapterBuffers(arena_));
    uncommitted_bytes_ += adapter_bytes;
    return executor;
  }

 private:
  ComputeContext compute_context() { return {kernels_, thread_pool_}; }

  absl::StatusOr<Matrix> RegisterWeights(absl::StatusOr<Matrix> packed_matrix) {
    if (packed_matrix.ok()) linear_runner_.RegisterWeights(*packed_matrix);
    return packed_matrix;
  }

  absl::StatusOr<Tensor<void>> AllocateTensor(int num_rows, int num_columns, size_t element_bytes) {
    const int stride = GetActivationStride(num_columns);
    const size_t num_bytes = element_bytes * num_rows * stride;
    ASSIGN_OR_RETURN(std::byte* const data, arena_.Allocate<std::byte>(num_bytes));
    uncommitted_bytes_ += num_bytes;
    return Tensor<void>{data, num_rows, num_columns, stride};
  }

  template <typename Element>
  static std::vector<float> ReadTensor(Tensor<Element> tensor, auto convert_to_float) {
    std::vector<float> host_values;
    for (int row = 0; row < tensor.num_rows; ++row) {
      host_values.append_range(std::views::transform(
          std::span(tensor.GetRow(row), tensor.num_columns), convert_to_float));
    }
    return host_values;
  }

  const Kernels& kernels_;
  const Shard shard_;
  Arena arena_;
  ThreadPool thread_pool_;
  const DeviceProperties properties_;
  LinearRunner linear_runner_;
  CpuCommunicator communicator_;
  const std::unique_ptr<Ops> ops_;

  // Activations, KV blocks and LinearRunner's buffers are committed when a step first writes them.
  // The system counts them as available until then, and allocating that memory again would
  // trigger the OOM killer.
  int64_t uncommitted_bytes_ = 0;
  int max_input_rows_ = 0;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Device> CreateCpuDevice(int num_threads, const cpu::Kernels& kernels) {
  return std::make_unique<cpu::CpuDevice>(num_threads, kernels);
}

DeviceSet GetCpuDevices(int num_threads) {
  const auto connect_shards = [num_threads](int num_shards) -> DeviceFactory {
    const auto group = std::make_shared<cpu::SharedMemoryCommunicator>(num_shards);
    return [=](int shard_index) -> std::unique_ptr<Device> {
      const Shard shard = {shard_index, num_shards};
      cpu::BindToNumaNodes(shard);
      return std::make_unique<cpu::CpuDevice>(num_threads / num_shards, cpu::GetBestKernels(),
                                              shard, group);
    };
  };
  return {num_threads, absl::StrCat("`num_threads` ", num_threads), connect_shards};
}

}  // namespace caravan
