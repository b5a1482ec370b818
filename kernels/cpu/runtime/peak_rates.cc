#include "kernels/cpu/runtime/peak_rates.h"

#include <algorithm>
#include <chrono>

#include "base/status.h"
#include "base/system_limits.h"
#include "base/thread_pool.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/runtime/arena.h"

namespace caravan::cpu {
namespace {

// The tasks' buffers total 1 GiB, which exceeds any CPU's last-level cache.
constexpr int kNumBenchmarkTasks = 1024;
constexpr size_t kElementsPerTask = (1 << 20) / sizeof(uint32_t);

// `run_task` returns its work units, bytes or operations. Returns the peak units per second.
double MeasurePeakRate(ThreadPool& thread_pool,
                       absl::FunctionRef<int64_t(int task_index)> run_task) {
  constexpr int kNumRepetitions = 5;
  double peak_rate = 0;
  for (int repetition = 0; repetition < kNumRepetitions; ++repetition) {
    std::atomic<int64_t> work_unit_count = 0;
    const auto start_time = std::chrono::steady_clock::now();
    thread_pool.ParallelFor(kNumBenchmarkTasks,
                            [&](int task_index, int) { work_unit_count += run_task(task_index); });
    const std::chrono::duration<double> elapsed_seconds =
        std::chrono::steady_clock::now() - start_time;
    peak_rate = std::max(peak_rate, work_unit_count / elapsed_seconds.count());
  }
  return peak_rate;
}

}  // namespace

absl::StatusOr<PeakRates> MeasurePeakRates() {
  const Kernels& kernels = GetBestKernels();
  ThreadPool thread_pool(CountUsableCores());
  Arena arena;
  ASSIGN_OR_RETURN(uint32_t* const memory,
                   arena.Allocate<uint32_t>(kNumBenchmarkTasks * kElementsPerTask));
  const auto get_buffer = [&](int task_index) {
    return std::span(memory + task_index * kElementsPerTask, kElementsPerTask);
  };
  thread_pool.ParallelFor(kNumBenchmarkTasks, [&](int task_index, int) {
    std::ranges::fill(get_buffer(task_index), 0x3f803f80);
  });
  return PeakRates{
      MeasurePeakRate(
          thread_pool,
          [&](int task_index) { return kernels.RunBandwidthBenchmark(get_buffer(task_index)); }),
      MeasurePeakRate(thread_pool, [&](int) { return kernels.RunPeakFlopsBenchmark(); }),
      MeasurePeakRate(thread_pool, [&](int) { return kernels.RunPeakInt8Benchmark(); })};
}

}  // namespace caravan::cpu
