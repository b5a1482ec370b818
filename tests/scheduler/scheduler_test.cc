#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

using testing::ElementsAre;

TEST(SchedulerTest, DecodesAreScheduledFirstAndPrefillsUseTheRemainingBudget) {
  SchedulerOptions options = MakeOptions(100);
  options.max_num_tokens = 32;
  SchedulerFixture fixture(options);
  fixture.scheduler.AddRequest(MakeParams(5, 10, 1));
  fixture.scheduler.AddRequest(MakeParams(70, 10, 2));
  fixture.scheduler.AddRequest(MakeParams(30, 10, 3));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(5, 27));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 31));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 12, 19));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 1, 11));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 1, 1));
}

TEST(SchedulerTest, APrefixSharedBySimultaneousRequestsIsComputedOnce) {
  for (const int max_num_tokens : {7, 50, 256}) {
    SchedulerOptions options = MakeOptions(100);
    options.max_num_tokens = max_num_tokens;
    SchedulerFixture fixture(options);
    for (TokenId last_token = 0; last_token < 8; ++last_token) {
      RequestParams params = MakeParams(96, 1, 1);
      params.prompt.push_back(last_token);
      fixture.scheduler.AddRequest(params);
    }
    fixture.scheduler.RunUntilIdle();
    EXPECT_EQ(fixture.GetStats().totals.num_computed_tokens, 96 + 8);
  }
}

TEST(SchedulerTest, AFollowUpPromptReusesTheGeneratedTokens) {
  SchedulerFixture fixture(MakeOptions(100));
  RequestParams params = MakeParams(20, 45, 1);
  const std::vector<TokenId> output_tokens =
      fixture.scheduler.RunRequest(params).result.outputs[0].tokens;
  params.prompt.insert(params.prompt.end(), output_tokens.begin(), output_tokens.end());
  const RecordedResponse& follow_up_response = fixture.scheduler.RunRequest(params);
  EXPECT_EQ(follow_up_response.usage.num_cached_tokens, 64);
  EXPECT_EQ(follow_up_response.result, ComputeSoloResult(params));
}

TEST(SchedulerTest, TheLastPromptTokenIsAlwaysComputed) {
  SchedulerFixture fixture(MakeOptions(100));
  fixture.scheduler.RunRequest(MakeParams(48, 2, 1));
  EXPECT_EQ(fixture.scheduler.RunRequest(MakeParams(48, 2, 1)).usage.num_cached_tokens, 47);
}

TEST(SchedulerTest, ADifferentSaltOrPromptLogprobsPreventCacheHits) {
  SchedulerFixture fixture(MakeOptions(100));
  RequestParams params = MakeParams(40, 2, 1);
  fixture.scheduler.RunRequest(params);
  params.cache_salt = "other";
  EXPECT_EQ(fixture.scheduler.RunRequest(params).usage.num_cached_tokens, 0);
  EXPECT_EQ(fixture.scheduler.RunRequest(params).usage.num_cached_tokens, 39);
  params.num_prompt_logprobs = 0;
  const RecordedResponse& logprobs_response = fixture.scheduler.RunRequest(params);
  EXPECT_EQ(logprobs_response.usage.num_cached_tokens, 0);
  EXPECT_EQ(logprobs_response.result.prompt_logprobs.size(), 39);
}

TEST(SchedulerTest, ParallelSequencesComputeTheirPromptOnceWithoutBlockReuse) {
  for (const int max_steps_in_flight : {1, 2}) {
    for (const auto& [prompt_length, max_tokens] : {std::pair{37, 6}, {32, 6}, {5, 6}, {37, 1}}) {
      SchedulerOptions options = MakeOptions(100);
      options.cache.enable_block_reuse = false;
      SchedulerFixture fixture(options, max_steps_in_flight);
      RequestParams params = MakeParams(prompt_length, max_tokens, 1);
      params.num_sequences = 8;
      params.sampling.temperature = 1;
      const RecordedResponse& response = fixture.scheduler.RunRequest(params);
      EXPECT_EQ(fixture.GetStats().totals.num_computed_tokens,
                prompt_length + 8 * (max_tokens - 1));
      EXPECT_EQ(response.result, ComputeSoloResult(params));
      EXPECT_EQ(response.usage.num_output_tokens, 8 * max_tokens);
    }
  }
}

TEST(SchedulerTest, TenantAndSaltPairsWithEqualConcatenationsShareNoBlocks) {
  SchedulerFixture fixture(MakeOptions(100));
  SchedulerHarness& scheduler = fixture.scheduler;
  const auto count_cached_tokens = [&](const char* tenant, const char* salt) {
    const RequestParams params = {
        .prompt = MakeRandomTokens(20, 1, 10), .cache_salt = salt, .tenant = tenant};
    return scheduler.RunRequest(params).usage.num_cached_tokens;
  };
  for (const int expected : {0, 19}) {
    EXPECT_EQ(count_cached_tokens("ab", "c"), expected);
    EXPECT_EQ(count_cached_tokens("a", "bc"), expected);
    EXPECT_EQ(count_cached_tokens("abc", ""), expected);
    EXPECT_EQ(count_cached_tokens("", "abc"), expected);
  }
}

TEST(SchedulerTest, PrefillChunksAreLimitedOnlyInMixedBatchesAndShrinkWithPosition) {
  SchedulerOptions options = MakeOptions(100);
  options.prefill_limit = {.max_tokens = 38, .attention_breakeven_position = 256};
  SchedulerFixture fixture(options);
  fixture.scheduler.AddRequest(MakeParams(3, 3, 1));
  fixture.scheduler.AddRequest(MakeParams(1000, 1, 2));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(3, 253));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 20));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(1, 19));
  EXPECT_THAT(fixture.RunIteration(), ElementsAre(256));
}

TEST(SchedulerTest, ShortOrHighPriorityArrivalsRunBeforeALongPrefillWithoutStarvingIt) {
  SchedulerOptions options = MakeOptions(400);
  options.max_num_tokens = 50;
  SchedulerFixture fixture(options);
  const RecordedResponse& long_response = fixture.scheduler.AddRequest(MakeParams(2000, 1, 1));
  fixture.RunIteration();
  const RecordedResponse& second_long_response =
      fixture.scheduler.AddRequest(MakeParams(1500, 1, 2));
  const RecordedResponse& short_response = fixture.scheduler.AddRequest(MakeParams(90, 1, 3));
  for (int step = 0; step < 4; ++step) fixture.RunIteration();
  EXPECT_TRUE(short_response.final_status.has_value());

  for (int step = 0; !long_response.final_status; ++step) {
    ASSERT_LT(step, 2 * 2000 / 50);
    RequestParams high_priority_params = MakeParams(100, 1, 10 + step);
    high_priority_params.priority = 1;
    fixture.scheduler.AddRequest(high_priority_params);
    fixture.RunIteration();
  }
  EXPECT_GT(fixture.GetStats().totals.num_completed_requests, 15);
  EXPECT_FALSE(second_long_response.final_status.has_value());
}

TEST(SchedulerTest, CancellationImmediatelyFreesAWaitingDecodingOrPausedRequest) {
  SchedulerFixture fixture(MakeOptions(4));
  fixture.scheduler.SeedOutputLengthEstimate();
  const RecordedResponse& decoding_response = fixture.scheduler.AddRequest(MakeParams(10, 54, 1));
  const RecordedResponse& paused_response = fixture.scheduler.AddRequest(MakeParams(10, 54, 2));
  const RecordedResponse& queued_response = fixture.scheduler.AddRequest(MakeParams(10, 54, 3));
  while (fixture.GetStats().totals.num_pauses == 0) fixture.RunIteration();
  ASSERT_GT(paused_response.usage.num_output_tokens, 0);
  ASSERT_EQ(queued_response.usage.num_output_tokens, 0);
  ASSERT_EQ(fixture.GetStats().num_running_sequences, 1);

  const int64_t num_computed_tokens = fixture.GetStats().totals.num_computed_tokens;
  for (const RecordedResponse* response :
       {&queued_response, &paused_response, &decoding_response}) {
    fixture.scheduler.CancelRequest(response->id);
    EXPECT_EQ(response->final_status, absl::CancelledError());
  }
  EXPECT_EQ(fixture.GetStats().cache.num_used_blocks(), 0);
  fixture.RunIteration();
  EXPECT_EQ(fixture.GetStats().totals.num_computed_tokens, num_computed_tokens);
}

TEST(SchedulerTest, NonFiniteLogitsFailOnlyTheirRequest) {
  SchedulerFixture fixture(MakeOptions(8));
  const RecordedResponse& non_finite_response =
      fixture.scheduler.AddRequest({.prompt = {1, FakeRunner::kNonFiniteToken}});
  const RecordedResponse& finite_response = fixture.scheduler.RunRequest(MakeParams(10, 5, 1));
  EXPECT_ERROR(*non_finite_response.final_status, kInternal, "not finite");
  EXPECT_EQ(finite_response.result, ComputeSoloResult(MakeParams(10, 5, 1)));
}

TEST(SchedulerTest, NonFinitePromptLogprobsFailTheRequestAndFreeItsBlocks) {
  SchedulerFixture fixture(MakeOptions(8));
  const RecordedResponse& response = fixture.scheduler.RunRequest(
      {.prompt = {1, FakeRunner::kNonFiniteToken, 2}, .max_tokens = 50, .num_prompt_logprobs = 0});
  EXPECT_ERROR(*response.final_status, kInternal, "not finite");
  EXPECT_EQ(response.usage.num_output_tokens, 0);
  EXPECT_EQ(fixture.GetStats().totals.num_steps, 1);
}

}  // namespace
}  // namespace caravan
