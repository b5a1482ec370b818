// Fairness between tenants in admission, the token budget and the KV cache.

#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

RequestParams MakeTenantParams(const std::string& tenant, int num_prompt_tokens, int max_tokens,
                               uint64_t seed = 0) {
  RequestParams params = MakeParams(num_prompt_tokens, max_tokens, seed);
  params.tenant = tenant;
  params.cache_salt = std::to_string(seed);
  return params;
}

class FairnessTest : public testing::TestWithParam<SchedulerPolicy> {
 protected:
  void CreateScheduler(int num_blocks, int max_batch_size = 16, int num_host_blocks = 0) {
    SchedulerOptions options = MakeOptions(num_blocks, GetParam());
    options.max_batch_size = max_batch_size;
    options.cache.num_host_blocks = num_host_blocks;
    fixture_.emplace(options);
  }

  const RecordedResponse& AddRequest(const RequestParams& params) {
    return fixture_->scheduler.AddRequest(params);
  }

  void RunSteps(int num_steps) {
    for (int i = 0; i < num_steps; ++i) fixture_->RunIteration();
  }

  // Returns false if `response` has not ended after `max_steps`.
  bool RunUntilEnd(const RecordedResponse& response, int max_steps) {
    for (int i = 0; i < max_steps && !response.final_status; ++i) RunSteps(1);
    return response.final_status.has_value();
  }

  // Runs three 320-token prompts 50 times each, and counts the runs with 319 cached tokens.
  int CountHitsOfRepeatedPrompts(const std::string& tenant) {
    int num_hits = 0;
    for (int i = 0; i < 150; ++i) {
      const RequestParams params = MakeTenantParams(tenant, 320, 1, i % 3);
      num_hits += fixture_->scheduler.RunRequest(params).usage.num_cached_tokens == 319;
    }
    return num_hits;
  }

  std::optional<SchedulerFixture> fixture_;
};

TEST_P(FairnessTest, APromptThatNeedsTheWholePoolNeitherBlocksOtherTenantsNorStarves) {
  fixture_.emplace(SchedulerOptions{.policy = GetParam(),
                                    .max_batch_size = 16,
                                    .max_num_tokens = 2048,
                                    .cache = {.num_device_blocks = 2048, .tokens_per_block = 32}});
  const RecordedResponse& running_response = AddRequest(MakeTenantParams("a", 500, 300));
  RunSteps(1);
  const RecordedResponse& large_response = AddRequest(MakeTenantParams("b", 65'400, 1));
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(RunUntilEnd(AddRequest(MakeTenantParams("c", 1, 1, i)), 1)) << "request " << i;
  }
  ASSERT_FALSE(running_response.final_status.has_value());

  // Overlapping requests, so the pool is never empty unless admission delays them.
  for (int step = 0; !large_response.final_status; ++step) {
    ASSERT_LT(step, 400);
    AddRequest(MakeTenantParams("c", 100, 5, step));
    RunSteps(1);
  }
  EXPECT_EQ(running_response.num_pauses, 0);
  EXPECT_EQ(large_response.wait_reason, WaitReason::kBlocksInUse);
}

TEST_P(FairnessTest, RequestsWithLargeMaxTokensAreBackfilledBeforeALargeWaitingPrompt) {
  CreateScheduler(200);
  AddRequest(MakeTenantParams("a", 300, 200));
  RunSteps(1);
  AddRequest(MakeTenantParams("b", 3100, 1));
  for (int i = 0; i < 100; ++i) {
    const RecordedResponse& response = AddRequest(MakeTenantParams("c", 10, 500, i));
    RunSteps(1);
    ASSERT_EQ(response.usage.num_output_tokens, 1) << "request " << i;
    fixture_->scheduler.CancelRequest(response.id);
  }
}

TEST_P(FairnessTest, ATenantsRunningRequestsDoNotMakeItsWaitingPromptBlockOtherTenants) {
  CreateScheduler(200);
  AddRequest(MakeTenantParams("b", 300, 3, 1));
  RunSteps(1);
  AddRequest(MakeTenantParams("b", 3100, 1, 2));
  AddRequest(MakeTenantParams("c", 1, 1));
  AddRequest(MakeTenantParams("b", 300, 100, 3));
  AddRequest(MakeTenantParams("d", 1, 20));
  RunSteps(10);
  const RecordedResponse& response = AddRequest(MakeTenantParams("c", 10, 500));
  RunSteps(1);
  EXPECT_EQ(response.usage.num_output_tokens, 1);
}

TEST_P(FairnessTest, ManyWaitingPromptsOfManyTenantsDoNotStarveASmallRequest) {
  CreateScheduler(40);
  AddRequest(MakeTenantParams("a", 100, 200));
  RunSteps(1);
  for (int i = 0; i < 300; ++i) AddRequest(MakeTenantParams(std::to_string(i % 100), 600, 1, i));
  RunSteps(1);
  EXPECT_TRUE(RunUntilEnd(AddRequest(MakeTenantParams("a", 1, 1)), 8));
}

TEST_P(FairnessTest, ATenantsSmallRequestsDoNotStarveAnotherTenantsMediumRequest) {
  CreateScheduler(40, /*max_batch_size=*/64);
  for (int i = 0; i < 300; ++i) AddRequest(MakeTenantParams("a", 2, 10 + i % 5, i));
  RunSteps(5);
  EXPECT_TRUE(RunUntilEnd(AddRequest(MakeTenantParams("b", 250, 1)), 25));
}

TEST_P(FairnessTest, ATenantThatFillsTheBatchSharesItWithAnotherTenant) {
  CreateScheduler(200, /*max_batch_size=*/4);
  RequestParams large_params = MakeTenantParams("a", 5, 100);
  large_params.num_sequences = 12;
  large_params.priority = 1;
  large_params.sampling.temperature = 1;
  const RecordedResponse& large_response = AddRequest(large_params);
  RunSteps(3);
  // A prompt that cannot be admitted is ahead of the next tenant.
  AddRequest(MakeTenantParams("b", 3190, 1));
  const RequestParams small_params = MakeTenantParams("c", 5, 20);
  const RecordedResponse& small_response = AddRequest(small_params);
  EXPECT_TRUE(RunUntilEnd(small_response, 23));
  fixture_->scheduler.RunUntilIdle();
  EXPECT_EQ(small_response.result, ComputeSoloResult(small_params));
  EXPECT_EQ(large_response.result, ComputeSoloResult(large_params));
}

TEST_P(FairnessTest, ATenantsLongPrefillsOfIncreasingPriorityDoNotDelayAnotherTenantsPrompt) {
  CreateScheduler(2000);
  for (int i = 0; i < 4; ++i) {
    RequestParams params = MakeTenantParams("a", 6000, 1, i);
    params.priority = i / 4.0F;
    AddRequest(params);
    RunSteps(2);
  }
  for (int i = 0; i < 5; ++i) {
    EXPECT_TRUE(RunUntilEnd(AddRequest(MakeTenantParams("b", 100, 1, i)), 2));
  }
}

TEST_P(FairnessTest, TwoTenantsLongPrefillsShareTheTokenBudgetEqually) {
  CreateScheduler(2000);
  for (int i = 0; i < 3; ++i) AddRequest(MakeTenantParams("a", 24 * 256, 1, i));
  RunSteps(1);
  const RecordedResponse& response = AddRequest(MakeTenantParams("b", 10 * 256, 1));
  EXPECT_FALSE(RunUntilEnd(response, 16));
  EXPECT_TRUE(RunUntilEnd(response, 6));
}

TEST_P(FairnessTest, RetentionProtectsAtMostATenantsFairShare) {
  for (const int num_host_blocks : {0, 96}) {
    CreateScheduler(128 - num_host_blocks, 16, num_host_blocks);
    for (int i = 0; i < 8; ++i) {
      RequestParams params = MakeTenantParams("a", 255, 1, i);
      params.retention = {{0, 255, kMaxBlockPriority}};
      fixture_->scheduler.RunRequest(params);
    }
    EXPECT_EQ(CountHitsOfRepeatedPrompts("b"), 147) << "num_host_blocks=" << num_host_blocks;
  }
}

TEST_P(FairnessTest, RetentionOfOnePromptThatFillsThePoolKeepsOnlyItsFairShare) {
  fixture_.emplace(SchedulerOptions{.policy = GetParam(),
                                    .max_batch_size = 16,
                                    .max_num_tokens = 2048,
                                    .cache = {.num_device_blocks = 64, .tokens_per_block = 32}});
  RequestParams params = MakeTenantParams("a", 2040, 1);
  params.retention = {{0, 2040, kMaxBlockPriority}};
  fixture_->scheduler.RunRequest(params);
  EXPECT_EQ(CountHitsOfRepeatedPrompts("b"), 147);
  EXPECT_GE(fixture_->scheduler.RunRequest(params).usage.num_cached_tokens, 32 * 32);
}

TEST_P(FairnessTest, ATenantThatOverflowsTheCacheEvictsItsOwnBlocks) {
  for (const int num_host_blocks : {0, 64}) {
    CreateScheduler(64, 16, num_host_blocks);
    const RequestParams params = MakeTenantParams("a", 320, 1);
    fixture_->scheduler.RunRequest(params);
    for (int i = 0; i < 50; ++i) fixture_->scheduler.RunRequest(MakeTenantParams("b", 200, 1, i));
    EXPECT_EQ(fixture_->scheduler.RunRequest(params).usage.num_cached_tokens, 319);
  }
}

INSTANTIATE_TEST_SUITE_P(Policies, FairnessTest,
                         testing::Values(SchedulerPolicy::kMaxUtilization,
                                         SchedulerPolicy::kGuaranteedNoEvict),
                         [](const auto& info) {
                           return info.param == SchedulerPolicy::kMaxUtilization
                                      ? "MaxUtilization"
                                      : "GuaranteedNoEvict";
                         });

TEST(TimeSliceTest, ASequenceThatFillsThePoolYieldsToAnotherTenantAndStillFinishes) {
  SchedulerFixture fixture(MakeOptions(40));
  const RequestParams large_params = MakeTenantParams("a", 540, 100);
  const RecordedResponse& large_response = fixture.scheduler.AddRequest(large_params);
  while (large_response.usage.num_output_tokens == 0) fixture.RunIteration();
  const RecordedResponse& first_response =
      fixture.scheduler.AddRequest(MakeTenantParams("b", 100, 1));
  for (int step = 0; step < 2; ++step) fixture.RunIteration();
  EXPECT_TRUE(first_response.final_status.has_value());

  for (int step = 1; !large_response.final_status; ++step) {
    ASSERT_LT(step, 200);
    fixture.scheduler.AddRequest(MakeTenantParams("b", 100, 3, step));
    fixture.RunIteration();
  }
  EXPECT_THAT(large_response.num_pauses, testing::AllOf(testing::Ge(2), testing::Le(5)));
  EXPECT_EQ(large_response.result, ComputeSoloResult(large_params));
}

TEST(TimeSliceTest, AFailedAllocationPausesTheTenantWithTheMostBlocks) {
  SchedulerFixture fixture(MakeOptions(70));
  const RecordedResponse& large_response =
      fixture.scheduler.AddRequest(MakeTenantParams("a", 600, 300));
  RequestParams params = MakeTenantParams("b", 1, 200);
  params.num_sequences = 2;
  params.sampling.temperature = 1;
  const RecordedResponse& small_response = fixture.scheduler.RunRequest(params);
  EXPECT_GT(large_response.num_pauses, 0);
  EXPECT_EQ(small_response.num_pauses, 0);
}

TEST(OutputLengthEstimateTest, OneTenantsOutputsDoNotChangeAnotherTenantsReservations) {
  SchedulerFixture fixture(MakeOptions(100));
  fixture.scheduler.SeedOutputLengthEstimate();
  fixture.scheduler.AddRequest(MakeTenantParams("b", 16, 1000));
  fixture.RunIteration();
  EXPECT_EQ(fixture.GetStats().num_reserved_blocks, 128 / 16);
}

}  // namespace
}  // namespace caravan
