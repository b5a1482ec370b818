// RoPE whose frequencies depend on the sequence length. FakeRunner rejects a step that attends to a
// slot of other frequencies.

#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

constexpr RopeLengthRule kDynamicRule = {.original_length = 40};
constexpr RopeLengthRule kLongRopeRule = {.original_length = 40, .recompute_on_crossing = true};

SchedulerOptions MakeRopeOptions(const RopeLengthRule& rule,
                                 SchedulerPolicy policy = SchedulerPolicy::kMaxUtilization) {
  SchedulerOptions options = MakeOptions(100, policy);
  options.rope_length_rule = rule;
  return options;
}

// Returns (first_position, num_tokens, rope_length) for each step of a request that runs alone.
std::vector<std::tuple<int, int, int>> ListChunks(const SchedulerOptions& options,
                                                  int max_steps_in_flight,
                                                  const RequestParams& params) {
  SchedulerFixture fixture(options, max_steps_in_flight);
  std::vector<std::tuple<int, int, int>> chunks;
  fixture.runner.set_wait_callback([&](const Batch& batch) {
    const BatchSequence& sequence = batch.sequences.front();
    chunks.emplace_back(sequence.first_position, sequence.num_tokens, sequence.rope_length);
  });
  fixture.scheduler.RunRequest(params);
  EXPECT_EQ(fixture.GetStats().totals.num_pauses, 0);
  return chunks;
}

TEST(RopeLengthTest, DynamicScalingUsesThePromptsLength) {
  SchedulerOptions options = MakeRopeOptions(kDynamicRule);
  options.max_num_tokens = 30;
  EXPECT_THAT(ListChunks(options, 1, MakeParams(50, 2, 1)),
              ElementsAre(FieldsAre(0, 30, 50), FieldsAre(30, 20, 50), FieldsAre(50, 1, 50)));
}

TEST(RopeLengthTest, LongRopeRecomputesASequenceWhenItExceedsTheOriginalLength) {
  for (const auto policy :
       {SchedulerPolicy::kMaxUtilization, SchedulerPolicy::kGuaranteedNoEvict}) {
    for (const int max_steps_in_flight : {1, 2}) {
      EXPECT_THAT(ListChunks(MakeRopeOptions(kLongRopeRule, policy), max_steps_in_flight,
                             MakeParams(39, 4, 1)),
                  ElementsAre(FieldsAre(0, 39, 39), FieldsAre(39, 1, 40), FieldsAre(0, 41, 41),
                              FieldsAre(41, 1, 42)));
    }
  }
}

TEST(RopeLengthTest, OnlyPromptsWithTheSameFrequenciesShareBlocks) {
  const auto list_cached_tokens = [](const RopeLengthRule& rule) {
    SchedulerFixture fixture(MakeRopeOptions(rule));
    std::vector<int> cached_token_counts;
    for (const int length : {30, 40, 41, 60, 60, 35}) {
      cached_token_counts.push_back(
          fixture.scheduler.RunRequest(MakeParams(length, 1, 1)).usage.num_cached_tokens);
    }
    return cached_token_counts;
  };
  EXPECT_THAT(list_cached_tokens(kDynamicRule), ElementsAre(0, 30, 0, 0, 59, 34));
  EXPECT_THAT(list_cached_tokens(kLongRopeRule), ElementsAre(0, 30, 0, 41, 59, 34));
}

TEST(RopeLengthTest, ParallelSequencesShareTheRecomputedPromptAndReportItsLogprobsOnce) {
  SchedulerFixture fixture(MakeRopeOptions(kLongRopeRule));
  RequestParams params = MakeParams(38, 6, 1);
  params.num_sequences = 8;
  params.num_prompt_logprobs = 0;
  params.sampling.temperature = 1;
  const RecordedResponse& response = fixture.scheduler.RunRequest(params);
  EXPECT_EQ(response.result, ComputeSoloResult(params, nullptr, kLongRopeRule));
  EXPECT_EQ(response.result.prompt_logprobs, ComputeSoloResult(params).prompt_logprobs);
  EXPECT_NE(response.result.outputs, ComputeSoloResult(params).outputs);
  EXPECT_LE(fixture.GetStats().totals.num_recomputed_tokens, 38 + 8 * 2);
  EXPECT_EQ(fixture.GetStats().cache.num_hit_tokens, 0);
}

}  // namespace
}  // namespace caravan
