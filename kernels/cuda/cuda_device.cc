#include "kernels/cuda/cuda_device.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "kernels/cuda/executor.h"
#include "kernels/cuda/gemm/weight_loader.h"
#include "kernels/cuda/kv_pool.h"
#include "kernels/cuda/ops.h"

namespace caravan {
namespace cuda {
namespace {

// Reserved for CUDA's allocations after the warm-up: lazily captured graphs and lazily loaded
// kernels.
constexpr int64_t kDriverReserveBytes = 512 << 20;

// More threads would only contend for the memory bus and the page tables.
constexpr int kMaxLoadThreads = 16;

class CudaDevice final : public Device {
 public:
  CudaDevice(const cudaDeviceProp& gpu, const CudaOptions& options, int shard_index,
             const std::shared_ptr<ShardGroup>& group, Stream stream)
      : properties_{
            .description = absl::StrFormat("%s, %d MiB, compute capability %d.%d%s", gpu.name,
                                           gpu.totalGlobalMem >> 20, gpu.major, gpu.minor,
                                           options.deterministic ? ", deterministic" : ""),
            .kernel_set_name = options.deterministic ? gpu.name : "CUDA",
            .max_steps_in_flight = StepQueue::kMaxStepsInFlight,
            .max_logit_rows = kMaxLogitRows,
            .max_memory_bound_tokens = 128,
            .max_invariant_tokens = options.deterministic ? INT_MAX : kSkinnyGemmRows},
        num_multiprocessors_(gpu.multiProcessorCount),
        uses_graphs_(options.uses_graphs),
        stream_(std::move(stream)),
        communicator_(group ? std::make_unique<CudaCommunicator>(group, shard_index, stream_.get())
                            : nullptr),
        uploader_(stream_.get(),
                  std::clamp(options.num_load_threads / (group ? group->num_shards() : 1), 1,
                             kMaxLoadThreads)),
        dispatcher_(stream_.get(), 10 * gpu.major + gpu.minor, options.deterministic, arena_),
        weight_loader_(stream_.get(), arena_, uploader_, dispatcher_),
        ops_(CreateOps(stream_.get(), num_multiprocessors_, dispatcher_)) {}

  // Work in flight still uses the members' memory.
  ~CudaDevice() override { static_cast<void>(cudaStreamSynchronize(stream_.get())); }

  absl::Status InitializeDispatcher() { return dispatcher_.InitializeCublasLt(); }

  const DeviceProperties& properties() const override { return properties_; }
  Ops& ops() override { return *ops_; }
  Communicator* communicator() override { return communicator_.get(); }

  DeviceMemory GetMemoryUsage() const override {
    return {arena_.allocated_bytes() + adapter_bytes_, PinnedBuffer::total_bytes()};
  }

  absl::StatusOr<int64_t> GetAvailableBytes() const override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RETURN_IF_ERROR(CheckCuda(cudaMemGetInfo(&free_bytes, &total_bytes), "querying free memory"));
    return std::max<int64_t>(0, static_cast<int64_t>(free_bytes) - kDriverReserveBytes);
  }

  absl::StatusOr<Matrix> LoadMatrix(std::span<const TensorView> parts, MatrixKind kind) override {
    return weight_loader_.LoadMatrix(parts, kind);
  }

  absl::StatusOr<Matrix> LoadMatrix(const QuantizedMatrix& matrix, MatrixKind kind) override {
    return weight_loader_.LoadMatrix(matrix, kind);
  }

  absl::StatusOr<Vector> LoadVector(const TensorView& vector) override {
    ASSIGN_OR_RETURN(float* const data, arena_.Allocate<float>(vector.num_columns));
    RETURN_IF_ERROR(uploader_.UploadTensor(vector, data));
    return Vector{data};
  }

  absl::StatusOr<Fp32Tensor> AllocateFp32Tensor(int num_rows, int num_columns) override {
    return AllocateTensor<float>(num_rows, num_columns);
  }

  absl::StatusOr<GemmInput> AllocateGemmInput(int num_rows, int num_columns) override {
    RETURN_IF_ERROR(dispatcher_.RegisterInput(num_rows));
    ASSIGN_OR_RETURN(const Tensor<Bf16> tensor, AllocateTensor<Bf16>(num_rows, num_columns));
    return tensor.Cast<void>();
  }

  absl::StatusOr<std::vector<float>> CopyToHost(Fp32Tensor values) override {
    return ReadTensor(values);
  }

  absl::StatusOr<std::vector<float>> CopyToHost(GemmInput values) override {
    ASSIGN_OR_RETURN(const std::vector<Bf16> elements, ReadTensor(values.Cast<Bf16>()));
    return std::vector(std::from_range, std::views::transform(elements, FromBf16));
  }

  int64_t GetKvBlockBytes(const ModelShape& shape) const override {
    return MakeKvLayer(shape, 0).block_bytes;
  }

  absl::StatusOr<std::unique_ptr<KvPool>> CreateKvPool(const ModelShape& shape) override {
    auto pool = std::make_unique<CudaKvPool>(stream_.get(), arena_, GetKvBlockBytes(shape));
    RETURN_IF_ERROR(pool->AllocateHostTier(shape.kv.num_host_blocks));
    return pool;
  }

  absl::StatusOr<std::unique_ptr<StepExecutor>> CreateExecutor(const ModelShape& shape) override {
    if (shape.group_size() > kPrefillTaskQueries) {
      return InvalidArgument(
          "the model has %d query heads for each KV head, but a GPU supports at most %d",
          shape.group_size(), kPrefillTaskQueries);
    }
    auto executor = std::make_unique<CudaExecutor>(
        DeviceResources{stream_.get(), num_multiprocessors_, uses_graphs_, arena_, uploader_,
                        dispatcher_, communicator_.get(), adapter_bytes_},
        shape);
    RETURN_IF_ERROR(executor->InitializeWorkspace());
    return executor;
  }

 private:
  template <typename Element>
  absl::StatusOr<Tensor<Element>> AllocateTensor(int num_rows, int num_columns) {
    const int stride = RoundUp(num_columns, kRowAlignment);
    ASSIGN_OR_RETURN(Element* const data,
                     arena_.Allocate<Element>(static_cast<size_t>(num_rows) * stride));
    return Tensor<Element>{data, num_rows, num_columns, stride};
  }

  template <typename Element>
  static absl::StatusOr<std::vector<Element>> ReadTensor(Tensor<Element> tensor) {
    std::vector<Element> host_values(static_cast<size_t>(tensor.num_rows) * tensor.num_columns);
    const size_t row_bytes = tensor.num_columns * sizeof(Element);
    RETURN_IF_ERROR(CheckCuda(
        cudaMemcpy2D(host_values.data(), row_bytes, tensor.data, tensor.stride * sizeof(Element),
                     row_bytes, tensor.num_rows, cudaMemcpyDeviceToHost),
        "reading activations"));
    return host_values;
  }

  const DeviceProperties properties_;
  const int num_multiprocessors_;
  const bool uses_graphs_;
  const Stream stream_;
  const std::unique_ptr<CudaCommunicator> communicator_;
  DeviceArena arena_;
  std::atomic<int64_t> adapter_bytes_ = 0;
  Uploader uploader_;
  GemmDispatcher dispatcher_;
  WeightLoader weight_loader_;
  const std::unique_ptr<Ops> ops_;
};

absl::StatusOr<cudaDeviceProp> GetSupportedGpu(int gpu_index) {
  cudaDeviceProp gpu{};
  RETURN_IF_ERROR(CheckCuda(cudaGetDeviceProperties(&gpu, gpu_index),
                            absl::StrCat("querying GPU ", gpu_index)));
  if (gpu.major < 8) {
    return absl::UnavailableError(
        absl::StrFormat("%s has compute capability %d.%d, but bf16 needs 8.0 (Ampere) or newer",
                        gpu.name, gpu.major, gpu.minor));
  }
  return gpu;
}

absl::StatusOr<DeviceFactory> ConnectGpus(const CudaOptions& options, int num_shards) {
  std::shared_ptr<ShardGroup> group;
  if (num_shards > 1) {
    ASSIGN_OR_RETURN(group, ShardGroup::ConnectShards(num_shards));
  }
  return [options, group](int shard_index) -> absl::StatusOr<std::unique_ptr<Device>> {
    ASSIGN_OR_RETURN(const cudaDeviceProp gpu, GetSupportedGpu(shard_index));
    RETURN_IF_ERROR(
        CheckCuda(cudaSetDevice(shard_index), absl::StrCat("opening GPU ", shard_index)));
    ASSIGN_OR_RETURN(Stream stream, CreateStream());
    auto device = std::make_unique<CudaDevice>(gpu, options, shard_index, group, std::move(stream));
    RETURN_IF_ERROR(device->InitializeDispatcher());
    return device;
  };
}

}  // namespace
}  // namespace cuda

absl::StatusOr<DeviceSet> FindGpus(const CudaOptions& options) {
  int driver_version = 0;
  RETURN_IF_ERROR(cuda::CheckCuda(cudaDriverGetVersion(&driver_version), "querying the driver"));
  if (driver_version == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  int num_visible_gpus = 0;
  const cudaError_t error = cudaGetDeviceCount(&num_visible_gpus);
  if (error == cudaErrorNoDevice) return absl::NotFoundError(cudaGetErrorString(error));
  RETURN_IF_ERROR(cuda::CheckCuda(error, "counting the GPUs"));
  RETURN_IF_ERROR(cuda::GetSupportedGpu(0).status());
  RETURN_IF_ERROR(cuda::CheckCuda(cudaSetDevice(0), "opening GPU 0"));
  int num_usable_gpus = 1;
  while (num_usable_gpus < num_visible_gpus && cuda::GetSupportedGpu(num_usable_gpus).ok())
    ++num_usable_gpus;
  return DeviceSet{num_usable_gpus,
                   absl::StrCat(num_usable_gpus, num_usable_gpus == 1 ? " GPU" : " GPUs"),
                   std::bind_front(cuda::ConnectGpus, options)};
}

}  // namespace caravan
