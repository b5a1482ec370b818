#include "server/engine/device_selection.h"

#include <utility>

#include "base/spdlog.h"
#include "base/status.h"
#include "base/system_limits.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/runtime/module_loader.h"

namespace caravan {
namespace {

// CPU throughput saturates at a few hundred tokens per step, and other processes share its memory.
constexpr DeviceDefaults kCpuDefaults = {.max_batch_size = 128,
                                         .max_num_tokens = 512,
                                         .max_prompt_chunk = 64,
                                         .kv_cache_memory_fraction = 0.5};

// A GPU step is memory-bound until it has hundreds of tokens.
constexpr DeviceDefaults kGpuDefaults = {.max_batch_size = 1024,
                                         .max_num_tokens = 8192,
                                         .max_prompt_chunk = 1024,
                                         .kv_cache_memory_fraction = 0.9};

}  // namespace

absl::StatusOr<DeviceSelection> SelectDevice(const EngineOptions& options) {
  const int num_threads = options.num_threads.value_or(CountUsableCores());
  if (options.device != DeviceType::kCpu) {
    absl::StatusOr<DeviceSet> gpus = LoadGpus({.deterministic = options.deterministic,
                                               .uses_graphs = !options.disable_cuda_graphs,
                                               .num_load_threads = num_threads});
    if (gpus.ok()) {
      if (options.device == DeviceType::kAuto) spdlog::info("Using the GPU, because one is usable");
      return DeviceSelection{*std::move(gpus), kGpuDefaults, /*is_gpu=*/true, num_threads};
    }
    if (options.device == DeviceType::kCuda) return WithContext("`device` cuda", gpus.status());
    spdlog::log(absl::IsNotFound(gpus.status()) ? spdlog::level::info : spdlog::level::warn,
                "Using the CPU, because no GPU is usable: {}",
                std::string(gpus.status().message()));
  }
  return DeviceSelection{GetCpuDevices(num_threads), kCpuDefaults,
                         /*is_gpu=*/false, num_threads};
}

}  // namespace caravan
