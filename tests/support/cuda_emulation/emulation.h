#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

// The emulation's internal interface. The emulated GPU reads these environment variables:
//   CARAVAN_EMULATED_GPUS             the number of GPUs
//   CARAVAN_EMULATED_MIB              the memory of each GPU, in MiB
//   CARAVAN_EMULATED_MAJOR            the major compute capability; 0 means that there is no GPU
//   CARAVAN_EMULATED_MINOR            the minor compute capability
//   CARAVAN_EMULATED_SEED             the order of blocks, warps and lanes
//   CARAVAN_EMULATED_GEMM_US          the emulated duration of a cuBLASLt GEMM
//   CARAVAN_EMULATED_FAULT_FILE       a path; once it exists, kernels fault
//   CARAVAN_EMULATED_NCCL_ERROR_FILE  a path; once it exists, collectives hang with an error
//   CARAVAN_EMULATED_CORRUPT          the component that silently returns wrong values:
//       mma, gemm, collective    the results are 10% too large
//       order                    only a GEMM's first heuristic avoids split-K when it is disallowed
//       graph                    a replay omits its middle node
//       copy                     a copy within the device omits its second half
//       kernel0, kernel1, ...    that kernel, in the order of first use, omits blockIdx.x 0

namespace caravan::emulation {

int GetEnvInt(const char* variable, int default_value);
bool IsCorrupted(std::string_view component);
// Whether the environment variable `variable` is set to the path of an existing file.
bool IsTriggerFilePresent(const char* variable);

inline constexpr float kCorruptionFactor = 1.1F;

// Memory that is initially all NaN, and ends as close as its alignment allows to a guard page.
class GuardedMemory {
 public:
  GuardedMemory(size_t num_bytes, size_t alignment);
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

  std::byte* data() const { return data_; }
  size_t size_bytes() const { return size_bytes_; }
  bool Contains(const void* start_address, size_t num_bytes) const;

 private:
  size_t size_bytes_;
  size_t mapped_bytes_;
  std::byte* mapping_;
  std::byte* data_;
};

void PoisonMemory(void* memory, size_t num_bytes);

// Checks the memory of the running stream's GPU, or else of this thread's current GPU.
bool IsDeviceMemory(const void* start_address, size_t num_bytes);
bool IsPinnedMemory(const void* start_address, size_t num_bytes);
size_t GetTotalMemoryBytes();

// Stops the kernel. As on a GPU, every later call fails.
void RaiseFault(const std::string& reason);
bool HasFaulted();
cudaError_t GetStickyError();

// While `is_hung` is true, no stream makes progress.
void SetStreamsHung(bool is_hung);
bool IsCapturing();

// An operation runs only once the host waits for it, which is the latest that a GPU could run it.
// It advances its stream's emulated clock by `duration_us`.
cudaError_t EnqueueOperation(cudaStream_t stream, std::function<void()> operation,
                             double duration_us = 0);

// Runs the oldest operation of `stream`, or returns false if its queue is empty.
bool RunNextOperation(cudaStream_t stream);

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body,
             bool skips_first_grid_column);

}  // namespace caravan::emulation
