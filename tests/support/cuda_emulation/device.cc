// The emulated GPUs: their settings, their memory and their sticky error.

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>

#include "tests/support/cuda_emulation/emulation.h"
#include "tests/support/cuda_emulation/statistics.h"

namespace caravan::emulation {
namespace {

using AllocationMap = std::map<const void*, GuardedMemory>;

struct DeviceState {
  std::recursive_mutex mutex;
  std::map<int, AllocationMap> device_allocations;  // By GPU.
  AllocationMap pinned_allocations;
  std::string fault_reason;
  std::atomic<bool> has_faulted = false;
};

// Never destroyed, since the threads of a failed shard may outlive main.
DeviceState& device_state = *new DeviceState();
thread_local int current_device = 0;

AllocationMap& GetDeviceAllocations() {
  const std::scoped_lock lock(device_state.mutex);
  return device_state.device_allocations[current_device];
}

bool ContainsRange(const AllocationMap& allocations, const void* start_address, size_t num_bytes) {
  const std::scoped_lock lock(device_state.mutex);
  const auto next_allocation = allocations.upper_bound(start_address);
  return next_allocation != allocations.begin() &&
         std::prev(next_allocation)->second.Contains(start_address, num_bytes);
}

size_t GetFreeMemoryBytes() {
  const std::scoped_lock lock(device_state.mutex);
  size_t free_bytes = GetTotalMemoryBytes();
  for (const auto& [start_address, memory] : GetDeviceAllocations())
    free_bytes -= memory.size_bytes();
  return free_bytes;
}

cudaError_t AllocateMemory(AllocationMap& allocations, void** memory, size_t num_bytes) {
  if (IsCapturing()) return cudaErrorStreamCaptureUnsupported;
  const std::scoped_lock lock(device_state.mutex);
  // The key is the allocated address, and GuardedMemory is not movable, so the node is rekeyed.
  AllocationMap temporary_map;
  temporary_map.try_emplace(nullptr, num_bytes, 256);
  AllocationMap::node_type node = temporary_map.extract(nullptr);
  node.key() = *memory = node.mapped().data();
  allocations.insert(std::move(node));
  return GetStickyError();
}

// Does not synchronize the streams, since cudaFree and cudaFreeHost do not guarantee that.
cudaError_t FreeMemory(AllocationMap& allocations, void* memory) {
  const std::scoped_lock lock(device_state.mutex);
  return allocations.erase(memory) == 1 ? GetStickyError() : cudaErrorInvalidValue;
}

}  // namespace

int GetEnvInt(const char* variable, int default_value) {
  const char* const env_value = std::getenv(variable);
  return env_value == nullptr ? default_value : std::stoi(env_value);
}

bool IsCorrupted(std::string_view component) {
  const char* const env_value = std::getenv("CARAVAN_EMULATED_CORRUPT");
  return env_value != nullptr && env_value == component;
}

bool IsTriggerFilePresent(const char* variable) {
  const char* const path = std::getenv(variable);
  return path != nullptr && std::filesystem::exists(path);
}

bool IsDeviceMemory(const void* start_address, size_t num_bytes) {
  return ContainsRange(GetDeviceAllocations(), start_address, num_bytes);
}

bool IsPinnedMemory(const void* start_address, size_t num_bytes) {
  return ContainsRange(device_state.pinned_allocations, start_address, num_bytes);
}

size_t GetTotalMemoryBytes() {
  return static_cast<size_t>(GetEnvInt("CARAVAN_EMULATED_MIB", 4096)) << 20;
}

void RaiseFault(const std::string& reason) {
  if (HasFaulted()) return;
  device_state.fault_reason = reason;
  device_state.has_faulted = true;
}

bool HasFaulted() { return device_state.has_faulted; }

cudaError_t GetStickyError() { return HasFaulted() ? cudaErrorLaunchFailure : cudaSuccess; }

}  // namespace caravan::emulation

using namespace caravan::emulation;  // NOLINT(google-build-using-namespace): a global C API.

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kMessages[] = {"no error",
                                       "invalid argument",
                                       "out of memory",
                                       "invalid configuration argument",
                                       "no CUDA-capable device is detected",
                                       "operation not permitted when stream is capturing",
                                       "device not ready"};
  return error == cudaErrorLaunchFailure ? device_state.fault_reason.c_str() : kMessages[error];
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  // With 2 multiprocessors, small tests cover both split-KV and the loop over tasks.
  *properties = {"Emulated GPU", GetTotalMemoryBytes(), GetEnvInt("CARAVAN_EMULATED_MAJOR", 8),
                 GetEnvInt("CARAVAN_EMULATED_MINOR", 0), 2};
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* device_count) {
  *device_count = GetEnvInt("CARAVAN_EMULATED_GPUS", 4);
  return GetEnvInt("CARAVAN_EMULATED_MAJOR", 8) == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceReset() {
  device_state.has_faulted = false;
  GetStatistics() = {};
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t num_bytes) {
  if (num_bytes > GetFreeMemoryBytes()) return cudaErrorMemoryAllocation;
  return AllocateMemory(GetDeviceAllocations(), memory, num_bytes);
}

cudaError_t cudaMallocHost(void** memory, size_t num_bytes) {
  return AllocateMemory(device_state.pinned_allocations, memory, num_bytes);
}

cudaError_t cudaFree(void* memory) { return FreeMemory(GetDeviceAllocations(), memory); }
cudaError_t cudaFreeHost(void* memory) {
  return FreeMemory(device_state.pinned_allocations, memory);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = GetFreeMemoryBytes();
  *total_bytes = GetTotalMemoryBytes();
  return cudaSuccess;
}
