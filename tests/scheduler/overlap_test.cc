// Overlapped steps: the order of the runner's calls, and the stats of each iteration.

#include "absl/strings/str_cat.h"
#include "server/metrics/recorder.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

using testing::ElementsAre;

TEST(FakeRunnerTest, RejectsCallsOutOfOrder) {
  FakeRunner runner(MakeOptions(8), /*max_steps_in_flight=*/2);
  const Batch batch;
  EXPECT_ERROR(runner.SubmitSampling(batch), kFailedPrecondition, "has no SubmitForward");
  ASSERT_OK(runner.SubmitForward(batch));
  EXPECT_ERROR(runner.WaitForResults(), kFailedPrecondition, "no sampled step");
  EXPECT_ERROR(runner.SubmitForward(batch), kFailedPrecondition, "precedes the SubmitSampling");
  EXPECT_ERROR(runner.SubmitSampling({.tokens = {1}}), kFailedPrecondition, "differs");
  ASSERT_OK(runner.SubmitSampling(batch));
  EXPECT_ERROR(runner.SubmitSampling(batch), kFailedPrecondition, "has no SubmitForward");
  ASSERT_OK(runner.SubmitForward(batch));
  ASSERT_OK(runner.SubmitSampling(batch));
  EXPECT_ERROR(runner.SubmitForward(batch), kFailedPrecondition, "max_steps_in_flight=2");
}

TEST(OverlapTest, TheNextStepIsSubmittedBeforeThePreviousResultsAreRead) {
  SchedulerFixture fixture(MakeOptions(8), /*max_steps_in_flight=*/2);
  const RecordedResponse& response = fixture.scheduler.AddRequest(MakeParams(10, 5, 1));
  fixture.RunIteration();
  EXPECT_EQ(fixture.runner.call_log(), "FSFSW");
  EXPECT_THAT(fixture.runner.last_batch().tokens, ElementsAre(~0));
  EXPECT_EQ(response.usage.num_output_tokens, 1);
}

TEST(OverlapTest, ARequestThatNeedsItsLastTokenDelaysOnlyTheSampling) {
  RequestParams penalty_params = MakeParams(4, 4, 0);
  penalty_params.sampling.frequency_penalty = 1;
  RequestParams bad_word_params = MakeParams(4, 4, 0);
  bad_word_params.bad_words = {"bc"};

  for (const RequestParams& params : {penalty_params, bad_word_params}) {
    SchedulerOptions options = MakeOptions(256);
    options.max_batch_size = 256;
    options.max_num_tokens = 1024;
    SchedulerFixture fixture(options, /*max_steps_in_flight=*/2);
    const RecordedResponse& response = fixture.scheduler.AddRequest(params);
    for (int seed = 1; seed < 256; ++seed) fixture.scheduler.AddRequest(MakeParams(4, 6, seed));
    fixture.scheduler.RunUntilIdle();

    // Every WaitForResults but the last follows the next step's forward pass. Sampling is deferred
    // in steps 2 to 4, and is immediate once the request has finished.
    EXPECT_EQ(fixture.runner.call_log(),
              absl::StrCat("FS", "FWS", "FWS", "FWS", "FSW", "FSW", "W"));
    EXPECT_EQ(response.result, ComputeSoloResult(params));
  }
}

struct OverlapCase {
  const char* name;
  int max_steps_in_flight;
  float frequency_penalty = 0;
  int max_speculative_batch_tokens = 0;
};

class IterationTest : public testing::TestWithParam<OverlapCase> {
 protected:
  static SchedulerOptions MakeCaseOptions() {
    SchedulerOptions options = MakeOptions(400);
    options.max_num_tokens = 50;
    options.max_speculative_batch_tokens = GetParam().max_speculative_batch_tokens;
    return options;
  }

  // A periodic prompt, so that long drafts are available.
  void AddDecodingRequest() {
    RequestParams params = {.max_tokens = 200};
    for (int i = 0; i < 24; ++i) params.prompt.push_back(i % FakeRunner::kVocabSize);
    params.sampling.frequency_penalty = GetParam().frequency_penalty;
    fixture_.scheduler.AddRequest(params);
  }

  SchedulerFixture fixture_{MakeCaseOptions(), GetParam().max_steps_in_flight};
};

TEST_P(IterationTest, EachIterationReportsTheTimeAndSizeOfOneStep) {
  Batch completed_batch;
  MetricsRecorder recorder;
  fixture_.runner.set_wait_callback([&](const Batch& batch) {
    completed_batch = batch;
    fixture_.scheduler.AdvanceClock(absl::Milliseconds(batch.tokens.size()));
  });
  AddDecodingRequest();
  fixture_.scheduler.AddRequest(MakeParams(120, 30, 1));
  while (!fixture_.scheduler->is_idle()) {
    fixture_.RunIteration();
    const IterationStats stats = fixture_.GetStats();
    recorder.RecordIteration(stats);
    const StepStats& step = stats.step;
    ASSERT_EQ(stats.totals.num_steps, stats.iteration);
    ASSERT_EQ(step.num_sequences(), completed_batch.sequences.size());
    ASSERT_EQ(step.num_prefill_tokens + step.num_decode_sequences + step.num_draft_tokens,
              completed_batch.tokens.size());
    ASSERT_EQ(stats.latency, absl::Milliseconds(completed_batch.tokens.size()));
  }
  const SchedulerTotals totals = fixture_.GetStats().totals;
  EXPECT_EQ(totals.num_draft_tokens > 0, GetParam().max_speculative_batch_tokens > 0);

  // recorder.step_time is exported as caravan_step_time_seconds.
  uint64_t num_observations = 0;
  for (const auto& count : recorder.step_time.bucket_counts) num_observations += count;
  EXPECT_EQ(num_observations, totals.num_steps);
  EXPECT_NEAR(recorder.step_time.sum,
              (totals.num_computed_tokens + totals.num_draft_tokens) / 1000.0, 1e-9);
}

TEST_P(IterationTest, ALongPrefillIsDeferredOnEveryOtherStep) {
  AddDecodingRequest();
  for (int i = 0; i < 20; ++i) fixture_.RunIteration();
  fixture_.scheduler.AddRequest(MakeParams(2000, 1, 1));
  for (int i = 0; i < 3; ++i) fixture_.RunIteration();

  // Each short prompt fills the budget, so a step computes one ('S') or the long prompt ('L').
  for (int seed = 2; seed < 20; ++seed) {
    RequestParams params = MakeParams(49, 1, seed);
    params.cache_salt = std::to_string(seed);
    fixture_.scheduler.AddRequest(params);
  }
  std::string step_pattern;
  fixture_.RunIteration();  // Completes a step that was in flight before the arrivals.
  fixture_.runner.set_wait_callback([&](const Batch& batch) {
    step_pattern += batch.sequences.back().first_position == 0 ? 'S' : 'L';
  });
  for (int i = 0; i < 12; ++i) fixture_.RunIteration();
  EXPECT_THAT(step_pattern, testing::AnyOf("SLSLSLSLSLSL", "LSLSLSLSLSLS"));
}

INSTANTIATE_TEST_SUITE_P(Runners, IterationTest,
                         testing::Values(OverlapCase{"Serial", 1}, OverlapCase{"Overlapped", 2},
                                         OverlapCase{"OverlappedWithPenalty", 2, 1},
                                         OverlapCase{"OverlappedWithSpeculation", 2, 0, 16}),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace caravan
