// The CUDA runtime's streams, events, graphs and kernel launches.

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tests/support/cuda_emulation/emulation.h"
#include "tests/support/cuda_emulation/statistics.h"

struct EmulatedGraph {
  struct Node {
    std::function<void()> operation;
    double duration_us;
  };

  std::vector<Node> nodes;
};

struct EmulatedStream {
  int device;
  std::deque<std::function<void()>> queue;
  size_t num_finished_operations = 0;
  double end_time_us = 0;  // When the last enqueued operation ends.
  std::optional<EmulatedGraph> capture;
};

struct EmulatedEvent {
  cudaStream_t stream = nullptr;
  size_t operation_count = 0;
  double time_us = 0;
};

namespace caravan::emulation {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr int kMaxSharedBytes = 99 << 10;  // The minimum over the supported GPUs.
constexpr double kMicrosecondsPerBlock = 1;

struct StreamState {
  std::recursive_mutex mutex;
  std::set<cudaStream_t> streams;
  std::map<const void*, size_t> shared_byte_limits;  // By kernel.
  std::atomic<bool> is_hung = false;
};

// Never destroyed, since the threads of a failed shard may outlive main.
StreamState& stream_state = *new StreamState();
thread_local bool is_capturing = false;

int GetCurrentDevice() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

// Returns cudaErrorNotReady if the streams hang before `operation_count` operations have finished.
cudaError_t RunOperations(cudaStream_t stream, size_t operation_count) {
  if (is_capturing) return cudaErrorStreamCaptureUnsupported;
  const std::scoped_lock lock(stream_state.mutex);
  while (stream->num_finished_operations < operation_count && RunNextOperation(stream)) {
  }
  return stream_state.is_hung ? cudaErrorNotReady : GetStickyError();
}

cudaError_t WaitForOperations(cudaStream_t stream, size_t operation_count) {
  cudaError_t error = cudaSuccess;
  while ((error = RunOperations(stream, operation_count)) == cudaErrorNotReady) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return error;
}

bool IsValidLaunchConfig(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  return grid.x >= 1 && grid.x < 1U << 31 && grid.y >= 1 && grid.y <= 65535 && grid.z == 1 &&
         block.x >= 1 && block.x <= 1024 && block.x % 32 == 0 && block.y == 1 && block.z == 1;
}

// Kernels are indexed in the order of first use.
size_t GetKernelIndex(const void* kernel) {
  std::vector<const void*>& kernels = GetStatistics().kernels;
  const size_t kernel_index = std::ranges::find(kernels, kernel) - kernels.begin();
  if (kernel_index == kernels.size()) kernels.push_back(kernel);
  return kernel_index;
}

}  // namespace

void SetStreamsHung(bool is_hung) { stream_state.is_hung = is_hung; }
bool IsCapturing() { return is_capturing; }

bool RunNextOperation(cudaStream_t stream) {
  if (stream == nullptr || stream->queue.empty() || stream_state.is_hung) return false;
  const int caller_device = GetCurrentDevice();
  cudaSetDevice(stream->device);
  if (!HasFaulted()) stream->queue.front()();
  cudaSetDevice(caller_device);
  stream->queue.pop_front();
  ++stream->num_finished_operations;
  return true;
}

cudaError_t EnqueueOperation(cudaStream_t stream, std::function<void()> operation,
                             double duration_us) {
  const std::scoped_lock lock(stream_state.mutex);
  if (!stream_state.streams.contains(stream) || stream->device != GetCurrentDevice()) {
    return cudaErrorInvalidValue;
  }
  if (stream->capture) {
    stream->capture->nodes.push_back({std::move(operation), duration_us});
  } else {
    stream->queue.push_back(std::move(operation));
    stream->end_time_us += duration_us;
  }
  return GetStickyError();
}

}  // namespace caravan::emulation

using namespace caravan::emulation;  // NOLINT(google-build-using-namespace): a global C API.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::scoped_lock lock(stream_state.mutex);
  stream_state.streams.insert(*stream = new EmulatedStream{GetCurrentDevice()});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const cudaError_t error = cudaStreamSynchronize(stream);
  const std::scoped_lock lock(stream_state.mutex);
  stream_state.streams.erase(stream);
  delete stream;
  return error;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return WaitForOperations(stream, SIZE_MAX);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new EmulatedEvent();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(stream_state.mutex);
  if (stream->capture) return cudaErrorStreamCaptureUnsupported;
  *event = {stream, stream->num_finished_operations + stream->queue.size(), stream->end_time_us};
  return cudaSuccess;
}

// A stream runs only up to the awaited event, so the stream's copies finish as late as possible.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return EnqueueOperation(stream, [recorded_event = *event]() mutable {
    static_cast<void>(cudaEventQuery(&recorded_event));
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return event->stream == nullptr ? cudaSuccess
                                  : WaitForOperations(event->stream, event->operation_count);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->stream == nullptr ? cudaSuccess
                                  : RunOperations(event->stream, event->operation_count);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_event,
                                 cudaEvent_t end_event) {
  const std::scoped_lock lock(stream_state.mutex);
  if (end_event->stream->num_finished_operations < end_event->operation_count)
    return cudaErrorNotReady;
  *milliseconds = (end_event->time_us - start_event->time_us) / 1000;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (std::exchange(is_capturing, true)) return cudaErrorStreamCaptureUnsupported;
  const std::scoped_lock lock(stream_state.mutex);
  ++GetStatistics().num_graph_captures;
  stream->capture.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!std::exchange(is_capturing, false)) return cudaErrorInvalidValue;
  *graph = new EmulatedGraph(*std::exchange(stream->capture, std::nullopt));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          uint64_t /*flags*/) {
  *executable = new EmulatedGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t stream) {
  return EnqueueOperation(stream, [] {});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const std::scoped_lock lock(stream_state.mutex);
  ++GetStatistics().num_graph_launches;
  const std::vector<EmulatedGraph::Node>& nodes = executable->nodes;
  const size_t omitted_index = IsCorrupted("graph") ? nodes.size() / 2 : nodes.size();
  cudaError_t error = cudaSuccess;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (i != omitted_index)
      error = EnqueueOperation(stream, nodes[i].operation, nodes[i].duration_us);
  }
  return error;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}

cudaError_t SetEmulatedSharedByteLimit(const void* kernel, int num_bytes) {
  if (num_bytes > kMaxSharedBytes) return cudaErrorInvalidValue;
  const std::scoped_lock lock(stream_state.mutex);
  stream_state.shared_byte_limits[kernel] = num_bytes;
  return cudaSuccess;
}

cudaError_t LaunchEmulatedKernel(const cudaLaunchConfig_t& config, const void* kernel,
                                 std::function<void()> thread_body) {
  if (!IsValidLaunchConfig(config)) return cudaErrorInvalidConfiguration;
  const std::scoped_lock lock(stream_state.mutex);
  if (config.dynamicSmemBytes >
      stream_state.shared_byte_limits.try_emplace(kernel, kDefaultSharedBytes).first->second) {
    return cudaErrorInvalidValue;
  }
  const bool is_corrupted = IsCorrupted("kernel" + std::to_string(GetKernelIndex(kernel)));
  return EnqueueOperation(
      config.stream,
      [config, is_corrupted, thread_body = std::move(thread_body)] {
        if (IsTriggerFilePresent("CARAVAN_EMULATED_FAULT_FILE")) RaiseFault("an injected fault");
        RunGrid(config, thread_body, /*skips_first_grid_column=*/is_corrupted);
      },
      kMicrosecondsPerBlock * config.gridDim.x * config.gridDim.y);
}
