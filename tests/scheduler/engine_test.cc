#include "server/engine/engine.h"

#include <array>
#include <future>
#include <thread>

#include "server/kv_tiers/disk_tier.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

const SchedulerOptions kOptions = {.max_batch_size = 4,
                                   .max_num_tokens = 16,
                                   .cache = {.num_device_blocks = 8, .tokens_per_block = 16}};

struct TestClient {
  OutputCallback MakeCallback() {
    return [this](const RequestOutput& output) {
      response.Append(output);
      if (output.final_status) end_promise.set_value();
    };
  }

  const RecordedResponse& WaitForResponse() {
    end_future.wait();
    return response;
  }

  RecordedResponse response;
  std::promise<void> end_promise;
  std::future<void> end_future = end_promise.get_future();
};

void FailTest(const absl::Status& status) { ADD_FAILURE() << status; }

TEST(EngineTest, RequestsFromManyThreadsMatchTheirSoloResults) {
  const Tokenizer* const tokenizer = &GetTestTokenizer();
  FakeRunner runner(kOptions, /*max_steps_in_flight=*/2);
  Engine engine(kOptions, runner, tokenizer, {FailTest});
  std::vector<std::jthread> threads(8);
  for (int thread_index = 0; thread_index < threads.size(); ++thread_index) {
    threads[thread_index] = std::jthread([&engine, tokenizer, thread_index] {
      for (int i = 0; i < 20; ++i) {
        RequestParams params = {.prompt = MakeRandomTokens(20 + i, thread_index, 10),
                                .max_tokens = 30};
        if (i % 2 == 1) params.stop_strings = {"#$"};
        TestClient client;
        ASSERT_OK(engine.SubmitRequest(params, client.MakeCallback()));
        EXPECT_EQ(client.WaitForResponse().result, ComputeSoloResult(params, tokenizer));
      }
    });
  }
}

// ThreadSanitizer also checks that the tier's threads never copy a block that a step uses.
TEST(EngineTest, DiskTierLoadsWritesAndEvictsWhileRequestsRunAndAreCancelled) {
  const TempDirectory cache_directory;
  SchedulerOptions options = kOptions;
  options.cache.num_host_blocks = 2;
  FakeRunner runner(options, /*max_steps_in_flight=*/2);
  runner.checks_reads = runner.checks_writes = false;
  const auto directory = std::make_shared<BlockDirectory>(runner.GetBlockMemory());
  const BlockFileFormat format = {.tokens_per_block = 16,
                                  .block_bytes = directory->memory().block_bytes};
  options.external_tiers = {
      .directory = directory,
      .tiers = {DiskTier::Open(cache_directory.path(), 20 * format.max_file_bytes(), format,
                               directory)
                    .value()},
      .load_timeout = absl::InfiniteDuration()};
  Engine engine(options, runner, nullptr, {FailTest});
  const auto run_requests = [&engine](int thread_index) {
    const auto count_loaded_blocks = [&] {
      return engine.stats_history().GetLatest().external_tiers.disk_loads.num_loaded_blocks;
    };
    for (int i = 0; count_loaded_blocks() < 300 && !HasFailure(); ++i) {
      RequestParams params = MakeParams(50, 3, Mix64(i + 1000 * thread_index) % 4);
      params.tenant = std::to_string(thread_index % 2);
      TestClient client;
      const RequestId id = engine.SubmitRequest(params, client.MakeCallback()).value();
      if (i % 5 == 0) engine.CancelRequest(id);
      if (i % 50 == 49) {
        EXPECT_OK(engine.ClearCache(params.tenant));
      }
      const RecordedResponse& response = client.WaitForResponse();
      EXPECT_TRUE(i % 5 == 0 || response.result == ComputeSoloResult(params));
    }
  };
  std::vector<std::jthread> threads(4);
  for (int i = 0; i < threads.size(); ++i) threads[i] = std::jthread(run_requests, i);
}

// Intended for ThreadSanitizer.
TEST(EngineTest, EveryMethodIsThreadSafeWhileRequestsRunAndTheEngineStops) {
  FakeRunner runner(kOptions, /*max_steps_in_flight=*/2);
  std::vector<TestClient> clients(300);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  const auto repeat_until_stopped = [&engine](auto action) {
    return std::jthread([&engine, action] {
      while (engine.GetStatus().ok()) action();
    });
  };
  const std::array threads = {
      repeat_until_stopped([&] { engine.GetSequenceStates().IgnoreError(); }),
      repeat_until_stopped([&] { engine.ClearCache().IgnoreError(); }), repeat_until_stopped([&] {
        engine.stats_history().GetNextAfter(engine.GetLoopCount().value_or(0));
      }),
      repeat_until_stopped(
          [&] { EXPECT_OK(engine.event_log().Subscribe(0).value().ReadNextBatch()); })};
  for (int i = 0; i < clients.size(); ++i) {
    const RequestParams params = {
        .prompt = MakeRandomTokens(40, i, 10), .max_tokens = 9, .tenant = std::to_string(i % 3)};
    const RequestId id = engine.SubmitRequest(params, clients[i].MakeCallback()).value();
    if (i % 4 == 1) engine.CancelRequest(id);
    if (i % 4 != 2) continue;
    EXPECT_EQ(clients[i].WaitForResponse().result, ComputeSoloResult(params));
  }
  engine.Stop();
  for (const TestClient& client : clients) EXPECT_TRUE(client.response.final_status.has_value());
}

TEST(EngineTest, ACancelledRequestGetsNoFurtherStep) {
  FakeRunner runner(kOptions);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  runner.set_wait_callback([&](const Batch& batch) {
    if (batch.positions.back() == 2) engine.CancelRequest(0);
  });
  TestClient client;
  ASSERT_OK(engine.SubmitRequest({.prompt = {1}, .max_tokens = 100}, client.MakeCallback()));
  EXPECT_TRUE(absl::IsCancelled(*client.WaitForResponse().final_status));
  EXPECT_EQ(client.response.usage.num_output_tokens, 3);
  engine.Stop();
  EXPECT_EQ(runner.last_batch().positions, std::vector{2});
}

TEST(EngineTest, StepsContinueWhileAnOutputCallbackRunsUntilTheOutputQueueIsFull) {
  // One output is in the callback, the queue is full, and the engine blocks on enqueuing another.
  constexpr int kMaxSteps = OutputThread::kMaxQueuedOutputs + 2;
  FakeRunner runner(kOptions);
  std::promise<void> unblock_promise;
  const std::future<void> unblock_future = unblock_promise.get_future();
  Engine engine(kOptions, runner, nullptr,
                {.on_failure = FailTest, .on_output = [&](const auto&) { unblock_future.wait(); }});
  const RequestParams params = {.prompt = {1}, .max_tokens = 100};
  TestClient client;
  ASSERT_OK(engine.SubmitRequest(params, client.MakeCallback()));
  while (engine.stats_history().GetLatest().totals.num_steps < kMaxSteps) std::this_thread::yield();
  EXPECT_EQ(engine.stats_history().GetLatest().totals.num_steps, kMaxSteps);
  unblock_promise.set_value();
  EXPECT_EQ(client.WaitForResponse().result, ComputeSoloResult(params));
}

TEST(EngineTest, AStopStringFreesTheSequenceBeforeTheClientsNextCall) {
  const Tokenizer* const tokenizer = &GetTestTokenizer();
  FakeRunner runner(kOptions, /*max_steps_in_flight=*/2);
  Engine engine(kOptions, runner, tokenizer, {FailTest});
  RequestParams params = {.prompt = {1}, .max_tokens = 100};
  params.stop_strings = {ComputeSoloResult(params, tokenizer).outputs[0].text.substr(0, 5)};
  TestClient client;
  ASSERT_OK(engine.SubmitRequest(params, client.MakeCallback()));
  EXPECT_EQ(client.WaitForResponse().usage.num_output_tokens, 5);
  EXPECT_THAT(engine.GetSequenceStates().value(), testing::IsEmpty());

  // This GetSequenceStates call returns after the iteration that follows the previous call.
  ASSERT_OK(engine.GetSequenceStates());
  const IterationStats stats = engine.stats_history().GetLatest();
  EXPECT_EQ(stats.totals.num_generated_tokens, 5);
  EXPECT_EQ(stats.totals.num_completed_requests, 1);
  EXPECT_EQ(stats.cache.num_used_blocks(), 0);
}

TEST(EngineTest, ABlockPriorityExpiresWhileTheEngineIsIdle) {
  FakeRunner runner(kOptions);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  EventLog::Subscription subscription = engine.event_log().Subscribe(0).value();
  TestClient client;
  ASSERT_OK(engine.SubmitRequest(
      {.prompt = MakeRandomTokens(16, 1, 10), .retention = {{0, 16, 90, absl::Milliseconds(20)}}},
      client.MakeCallback()));
  client.WaitForResponse();
  while (true) {
    const auto next_batch = subscription.ReadNextBatch().value();
    if (next_batch &&
        std::holds_alternative<KvEvent::Updated>(next_batch->batch->events.back().change))
      break;
    std::this_thread::yield();
  }
  EXPECT_EQ(engine.stats_history().GetLatest().totals.num_steps, 1);
}

TEST(EngineTest, TheMemoryChargeIsReleasedBeforeAFinishedOrCancelledRequestsLastOutput) {
  FakeRunner runner(kOptions);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  std::weak_ptr<int> weak_charge;
  runner.set_wait_callback([&](const Batch& batch) {
    EXPECT_FALSE(weak_charge.expired());
    if (batch.positions.back() == 5) engine.CancelRequest(1);
  });
  for (const int max_tokens : {3, 100}) {
    auto charge = std::make_shared<int>();
    weak_charge = charge;
    TestClient client;
    ASSERT_OK(engine.SubmitRequest({.prompt = {1}, .max_tokens = max_tokens}, client.MakeCallback(),
                                   std::move(charge)));
    EXPECT_EQ(client.WaitForResponse().final_status->ok(), max_tokens == 3);
    EXPECT_TRUE(weak_charge.expired());
  }
}

TEST(EngineTest, TimesAreOnTheMonotonicClock) {
  FakeRunner runner(kOptions);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  const absl::Time start_time = GetMonotonicTime();
  std::promise<RequestTiming> promise;
  ASSERT_OK(engine.SubmitRequest(
      {.prompt = {1}}, [&](const RequestOutput& output) { promise.set_value(output.timing); }));
  const RequestTiming timing = promise.get_future().get();
  engine.Stop();
  EXPECT_TRUE(std::ranges::is_sorted(std::array{
      start_time, timing.arrival_time, *timing.first_scheduled_time, *timing.first_token_time,
      engine.stats_history().GetLatest().end_time, GetMonotonicTime()}));

  const absl::Time earlier_wall_time = absl::FromChrono(std::chrono::system_clock::now());
  const absl::Time wall_time = ToWallTime(GetMonotonicTime());
  EXPECT_LT(absl::AbsDuration(wall_time - earlier_wall_time), absl::Minutes(1));
}

TEST(EngineTest, AnIdleEngineRunsNoIteration) {
  FakeRunner runner(kOptions);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  for (int i = 0; i < 100; ++i) ASSERT_OK(engine.GetSequenceStates());
  EXPECT_EQ(engine.stats_history().GetLatest().iteration, 0);
}

TEST(EngineTest, AStoppedEngineRejectsRequests) {
  FakeRunner runner(kOptions);
  Engine engine(kOptions, runner, nullptr, {FailTest});
  engine.Stop();
  EXPECT_ERROR(engine.SubmitRequest({.prompt = {1}}, nullptr), kUnavailable, "shutting down");
}

TEST(EngineTest, ADeviceFailureAbortsActiveRequestsAndRejectsNewRequests) {
  struct FailingRunner : FakeRunner {
    using FakeRunner::FakeRunner;
    absl::Status SubmitForward(const Batch& /*batch*/) override {
      return absl::InternalError("injected fault");
    }
  } runner(kOptions);
  absl::Status reported_status;
  Engine engine(kOptions, runner, nullptr,
                {[&](const absl::Status& status) { reported_status = status; }});
  TestClient client;
  ASSERT_OK(engine.SubmitRequest({.prompt = {1}}, client.MakeCallback()));
  EXPECT_ERROR(*client.WaitForResponse().final_status, kUnavailable,
               "the device failed: injected fault");
  EXPECT_ERROR(reported_status, kInternal, "injected fault");
  EXPECT_ERROR(engine.SubmitRequest({.prompt = {1}}, nullptr), kUnavailable, "injected fault");
}

}  // namespace
}  // namespace caravan
