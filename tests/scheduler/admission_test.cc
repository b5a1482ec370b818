#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

using testing::ElementsAre;

TEST(AdmissionTest, AWaitingRequestIsAdmittedInTheStepAfterAnotherFinishes) {
  SchedulerOptions options = MakeOptions(100);
  options.max_batch_size = 2;
  SchedulerFixture fixture(options);
  fixture.scheduler.AddRequest(MakeParams(3, 1, 1));
  fixture.scheduler.AddRequest(MakeParams(4, 9, 2));
  fixture.scheduler.AddRequest(MakeParams(5, 9, 3));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(3, 4));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 5));
}

TEST(AdmissionTest, GuaranteedNoEvictReservesEachRequestsMaxTokens) {
  SchedulerFixture fixture(MakeOptions(8, SchedulerPolicy::kGuaranteedNoEvict));
  fixture.scheduler.AddRequest(MakeParams(5, 76, 1));  // 5 blocks
  fixture.scheduler.AddRequest(MakeParams(6, 11, 2));  // 1 block
  fixture.scheduler.AddRequest(MakeParams(7, 26, 3));  // 2 blocks
  fixture.scheduler.AddRequest(MakeParams(8, 1, 4));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(5, 6, 7));
  fixture.scheduler.RunUntilIdle();
  EXPECT_EQ(fixture.GetStats().totals.num_pauses, 0);
}

TEST(AdmissionTest, RequestsThatExceedThePoolArePausedAndMatchTheirSoloResults) {
  for (const int max_steps_in_flight : {1, 2}) {
    SchedulerFixture fixture(MakeOptions(8), max_steps_in_flight);
    fixture.scheduler.SeedOutputLengthEstimate();
    std::vector<const RecordedResponse*> responses(4);
    for (int i = 0; i < 4; ++i) responses[i] = &fixture.scheduler.AddRequest(MakeParams(10, 86, i));
    fixture.RunIteration();
    EXPECT_EQ(fixture.GetStats().step.num_prefill_sequences, 4);
    EXPECT_EQ(fixture.GetStats().step.num_prefill_tokens, 4 * 10);
    fixture.scheduler.RunUntilIdle();
    EXPECT_GT(fixture.GetStats().totals.num_pauses, 0);
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(responses[i]->result, ComputeSoloResult(MakeParams(10, 86, i)));
    }
  }
}

TEST(AdmissionTest, AFailedAllocationFreesTheBlocksOfEarlierPrefillChunks) {
  const SchedulerOptions options = MakeOptions(3);
  KvCache cache(options.cache);
  Request first_request(1, MakeParams(32, 1, 1));
  Request second_request(2, MakeParams(32, 1, 2));
  const std::vector<Sequence*> running = {first_request.sequences().data(),
                                          second_request.sequences().data()};
  Step step;
  BatchBuilder builder(options, cache, step);
  EXPECT_EQ(builder.AllocateRunning(running, /*prefills=*/running).failed_sequence, running[1]);
  EXPECT_EQ(cache.num_free_blocks(), 3);
}

TEST(AdmissionTest, RequestsAreAdmittedByPriorityThenArrival) {
  SchedulerFixture fixture(MakeOptions(100));
  int prompt_length = 2;
  for (const float priority : {0.1F, 0.5F, 0.9F, 0.5F}) {
    RequestParams params = MakeParams(++prompt_length, 2, 0);
    params.cache_salt = std::to_string(prompt_length);
    params.priority = priority;
    fixture.scheduler.AddRequest(params);
  }
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(5, 4, 6, 3));
}

TEST(AdmissionTest, TenantsAreServedRoundRobinRegardlessOfQueueLengthAndPriority) {
  SchedulerFixture fixture({.max_batch_size = 1,
                            .max_num_tokens = 16,
                            .cache = {.num_device_blocks = 8, .tokens_per_block = 16}});
  SchedulerHarness& scheduler = fixture.scheduler;
  for (int i = 0; i < 50; ++i) {
    scheduler.AddRequest({.prompt = {1}, .priority = 1, .tenant = "busy"});
  }
  const RecordedResponse& first_response =
      scheduler.AddRequest({.prompt = {2}, .priority = 0, .tenant = "light"});
  const RecordedResponse& second_response =
      scheduler.AddRequest({.prompt = {3}, .priority = 0, .tenant = "light"});
  for (int step = 1; step <= 4; ++step) {
    ASSERT_OK(scheduler.RunIteration());
    EXPECT_EQ(first_response.final_status.has_value(), step >= 2);
    EXPECT_EQ(second_response.final_status.has_value(), step >= 4);
  }
}

TEST(AdmissionTest, ATenantThatFillsTheBatchOrThePoolIsPausedForAnotherTenant) {
  for (const auto& [batch_size, num_blocks] : {std::pair(4, 100), std::pair(16, 28)}) {
    SchedulerFixture fixture({.max_batch_size = batch_size,
                              .max_num_tokens = 64,
                              .cache = {.num_device_blocks = num_blocks, .tokens_per_block = 16}});
    SchedulerHarness& scheduler = fixture.scheduler;
    const RequestParams busy_params = {
        .prompt = {1}, .max_tokens = 100, .priority = 1, .tenant = "a"};
    std::vector<const RecordedResponse*> responses(20);
    for (const RecordedResponse*& response : responses) {
      response = &scheduler.AddRequest(busy_params);
    }
    ASSERT_OK(scheduler.RunIteration());
    ASSERT_EQ(scheduler->GetStats().num_running_sequences, 4);

    const RecordedResponse& other_tenant_response =
        scheduler.AddRequest({.prompt = {2}, .priority = 0, .tenant = "b"});
    ASSERT_OK(scheduler.RunIteration());
    ASSERT_OK(scheduler.RunIteration());
    EXPECT_TRUE(other_tenant_response.final_status.has_value());
    scheduler.RunUntilIdle();
    EXPECT_EQ(scheduler->GetStats().totals.num_pauses, 1);
    for (const RecordedResponse* response : responses) {
      EXPECT_EQ(response->result, ComputeSoloResult(busy_params));
    }
  }
}

TEST(AdmissionTest, TheLowestPriorityRequestIsPausedAndResumesFromTheHostTier) {
  SchedulerOptions options = MakeOptions(6);
  options.cache.num_host_blocks = 8;
  SchedulerFixture fixture(options);
  fixture.scheduler.SeedOutputLengthEstimate();
  RequestParams low_priority_params = MakeParams(10, 80, 1);
  low_priority_params.priority = 0.1F;
  const RecordedResponse& response = fixture.scheduler.AddRequest(low_priority_params);
  fixture.RunIteration();
  fixture.scheduler.AddRequest(MakeParams(10, 80, 2));
  while (fixture.GetStats().num_paused_sequences == 0) fixture.RunIteration();
  EXPECT_EQ(fixture.scheduler->GetSequenceStates().front().stage, Stage::kPaused);

  fixture.scheduler.RunUntilIdle();
  EXPECT_EQ(response.result, ComputeSoloResult(low_priority_params));
  EXPECT_GT(fixture.GetStats().cache.num_onboarded_blocks, 0);
  EXPECT_EQ(fixture.GetStats().totals.num_recomputed_tokens, 0);
}

TEST(AdmissionTest, ShortRequestsSkipALargeReservationUpToTheSkipLimit) {
  SchedulerFixture fixture(MakeOptions(20, SchedulerPolicy::kGuaranteedNoEvict));
  uint64_t seed = 0;
  fixture.scheduler.AddRequest(MakeParams(8, 20, ++seed));
  const RecordedResponse& large_response =
      fixture.scheduler.AddRequest(MakeParams(100, 204, ++seed));
  for (int i = 0; i < 10; ++i) fixture.scheduler.AddRequest(MakeParams(4, 8, ++seed));
  EXPECT_EQ(fixture.RunIteration().size(), 11);
  EXPECT_THAT(fixture.GetStats().num_waiting_by_reason, ElementsAre(0, 0, 1, 0, 0, 0));

  // Without the skip limit, one short request per step would starve the large request.
  for (int step = 0; large_response.usage.num_output_tokens == 0; ++step) {
    ASSERT_LT(step, AdmissionQueue::kMaxSkipCount + 20);
    fixture.scheduler.AddRequest(MakeParams(4, 8, ++seed));
    fixture.RunIteration();
  }
}

TEST(AdmissionTest, StatsDistinguishReservedFromUsedBlocks) {
  SchedulerFixture fixture(MakeOptions(40, SchedulerPolicy::kGuaranteedNoEvict));
  for (int i = 0; i < 30; ++i) fixture.scheduler.AddRequest(MakeParams(10, 150, i));
  fixture.RunIteration();
  const IterationStats stats = fixture.GetStats();
  EXPECT_EQ(stats.num_running_sequences, 4);
  EXPECT_EQ(stats.cache.num_used_blocks(), 4);
  EXPECT_EQ(stats.num_reserved_blocks, 36);
  EXPECT_THAT(stats.num_waiting_by_reason, ElementsAre(0, 0, 26, 0, 0, 0));
}

// Returns the cost in computed tokens, with an overhead of 16 tokens per step.
int64_t ComputeWorkloadCost(SchedulerPolicy policy, int num_blocks,
                            const std::function<RequestParams(int)>& make_params) {
  SchedulerOptions options = MakeOptions(num_blocks, policy);
  options.max_batch_size = 32;
  SchedulerFixture fixture(options);
  for (int i = 0; i < 128; ++i) fixture.scheduler.AddRequest(make_params(i));
  fixture.scheduler.RunUntilIdle();
  const SchedulerTotals totals = fixture.GetStats().totals;
  return totals.num_computed_tokens + 16 * totals.num_steps;
}

TEST(AdmissionTest, MaxUtilizationCostsNoMoreWhenTheWorkingSetIsThreeTimesThePool) {
  const auto make_params = [](int i) {
    return MakeParams(64 + i * 37 % 129, 64 + i * 53 % 129, i);
  };
  constexpr int kNumBlocks = 32 * 256 / 16 / 3;
  EXPECT_LE(ComputeWorkloadCost(SchedulerPolicy::kMaxUtilization, kNumBlocks, make_params),
            ComputeWorkloadCost(SchedulerPolicy::kGuaranteedNoEvict, kNumBlocks, make_params));
}

TEST(AdmissionTest, MaxUtilizationCostsUnderHalfWhenOutputsAreFarBelowMaxTokens) {
  const auto make_params = [](int i) {
    RequestParams params = MakeParams(10, 2048, i);
    params.stop_tokens = {0};
    return params;
  };
  EXPECT_LT(2 * ComputeWorkloadCost(SchedulerPolicy::kMaxUtilization, 160, make_params),
            ComputeWorkloadCost(SchedulerPolicy::kGuaranteedNoEvict, 160, make_params));
}

TEST(AdmissionTest, AStepStaysInBudgetWhenOneAdmissionEvictsThePrefixOfTheNext) {
  SchedulerOptions options = MakeOptions(8);
  options.max_num_tokens = 90;
  SchedulerFixture fixture(options);
  fixture.scheduler.RunRequest(MakeParams(96, 1, 1));
  fixture.scheduler.AddRequest(MakeParams(80, 1, 2));
  // FakeRunner checks the budget.
  const RecordedResponse& partial_hit_response = fixture.scheduler.RunRequest(MakeParams(97, 1, 1));
  EXPECT_THAT(partial_hit_response.usage.num_cached_tokens,
              testing::AllOf(testing::Gt(0), testing::Lt(96)));
  EXPECT_EQ(partial_hit_response.result, ComputeSoloResult(MakeParams(97, 1, 1)));
}

}  // namespace
}  // namespace caravan
