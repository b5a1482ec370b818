// Times the engine thread's work in a step, other than running the model: scheduling, the cache,
// recording the results, the event log and the stats. 256 requests run at a time, each with a
// 128-token prompt and about 256 output tokens, and every new block evicts a cached one. Each
// request belongs to a random tenant.

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "benchmark/benchmark.h"
#include "kvcache/events/event_log.h"
#include "scheduler/scheduler.h"
#include "tests/bench/paced_runner.h"

namespace caravan {
namespace {

constexpr int kMaxBatchSize = 256;
constexpr int kVocabSize = 50000;

class SchedulerWorkload {
 public:
  SchedulerWorkload(int num_blocks, int num_tenants)
      : num_tenants_(num_tenants),
        scheduler_({.max_batch_size = kMaxBatchSize,
                    .max_num_tokens = 8192,
                    .cache = {.num_device_blocks = num_blocks}},
                   runner_) {}

  // Adds requests until `num_requests` are active. Not timed, because RPC threads build requests.
  void RefillRequests(int num_requests, int num_prompt_tokens, int min_output_tokens,
                      int max_output_tokens) {
    for (int num_active_requests = scheduler_.GetStats().num_active_requests;
         num_active_requests < num_requests; ++num_active_requests) {
      const uint64_t seed = Mix64(++last_request_id_);
      RequestParams params;
      if (num_tenants_ > 1) params.tenant = std::to_string(Mix64(~seed) % num_tenants_);
      params.max_tokens = min_output_tokens + seed % (max_output_tokens - min_output_tokens + 1);
      for (int i = 0; i < num_prompt_tokens; ++i) {
        params.prompt.push_back(Mix64(seed + i) % kVocabSize);
      }
      scheduler_.AddRequest(std::make_unique<Request>(last_request_id_, params));
    }
  }

  IterationStats RunIteration() {
    if (!scheduler_.RunIteration().ok()) std::abort();
    event_log_.AppendEvents(scheduler_.cache().TakeEvents());
    benchmark::DoNotOptimize(scheduler_.TakeOutput());
    return scheduler_.GetStats();
  }

 private:
  const int num_tenants_;
  PacedRunner runner_{kVocabSize, /*max_steps_in_flight=*/1, /*step_time=*/{}};
  Scheduler scheduler_;
  EventLog event_log_{/*capacity_blocks=*/65536, /*max_batch_blocks=*/4096};
  RequestId last_request_id_ = 0;
};

void BenchmarkIteration(benchmark::State& state) {
  const int num_waiting_requests = state.range(0);
  SchedulerWorkload workload(state.range(1), state.range(2));
  // Fills the pool with cached blocks.
  for (TierStats pool; pool.num_blocks == 0 || pool.num_cached_blocks < pool.num_free_blocks;) {
    workload.RefillRequests(16, 512, 1, 1);
    pool = workload.RunIteration().cache.device;
  }
  const auto refill_requests = [&] {
    workload.RefillRequests(kMaxBatchSize + num_waiting_requests, 128, 128, 384);
  };
  for (int i = 0; i < 1000; ++i) {
    refill_requests();
    workload.RunIteration();
  }

  while (state.KeepRunning()) {
    refill_requests();
    const auto start_time = std::chrono::steady_clock::now();
    workload.RunIteration();
    state.SetIterationTime(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start_time).count());
  }
}

BENCHMARK(BenchmarkIteration)
    ->ArgNames({"waiting", "blocks", "tenants"})
    ->Args({1000, 100'000, 1})
    ->Args({10'000, 100'000, 1})
    ->Args({1000, 1'000'000, 1})
    ->Args({10'000, 100'000, 4})
    ->Args({10'000, 100'000, 10'000})
    ->Iterations(20000)
    ->UseManualTime()
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace caravan

BENCHMARK_MAIN();
