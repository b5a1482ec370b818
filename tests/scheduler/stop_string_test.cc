#include "server/engine/stop_string_filter.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

using testing::ElementsAre;

// Returns the text emitted for each chunk, with "|" appended at a match. The first
// `num_min_chunks` cannot complete a match.
std::vector<std::string> FilterChunks(const std::vector<std::string>& stop_strings,
                                      const std::vector<std::string>& chunks,
                                      int num_min_chunks = 0) {
  StopStringFilter filter(stop_strings);
  std::vector<std::string> emitted;
  for (std::string text : chunks) {
    const bool has_match = filter.FilterText(text, std::ssize(emitted) >= num_min_chunks);
    emitted.push_back(has_match ? text + "|" : text);
    if (has_match) break;
  }
  return emitted;
}

TEST(StopStringFilterTest, NoPartOfAMatchThatSpansChunksIsEmitted) {
  EXPECT_THAT(FilterChunks({"END"}, {"the E", "N", "D of it"}), ElementsAre("the ", "", "|"));
}

TEST(StopStringFilterTest, APartialMatchIsEmittedAsSoonAsItFails) {
  EXPECT_THAT(FilterChunks({"aab"}, {"a", "a", "a", "c"}), ElementsAre("", "", "a", "aac"));
}

TEST(StopStringFilterTest, TheEarliestMatchEndsTheText) {
  EXPECT_THAT(FilterChunks({"cd", "bc"}, {"abcde"}), ElementsAre("a|"));
}

TEST(StopStringFilterTest, AMatchBeforeStoppingIsAllowedIsOrdinaryText) {
  EXPECT_THAT(FilterChunks({"ab", "abxy"}, {"ab", "x", "a", "b"}, 1),
              ElementsAre("", "", "abx", "|"));
}

TEST(StopStringFilterTest, MatchesASearchOfTheWholeText) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const auto make_random_text = [&](int length, uint64_t salt) {
      std::string text;
      for (const TokenId bit : MakeRandomTokens(length, seed * 8 + salt, 2)) text += "ab"[bit];
      return text;
    };
    const std::string stop_string = make_random_text(1 + seed % 6, 0);
    const std::string text = make_random_text(24, 1) + stop_string;
    const size_t chunk_size = 1 + seed % 5;
    std::vector<std::string> chunks;
    for (size_t i = 0; i < text.size(); i += chunk_size) {
      chunks.push_back(text.substr(i, chunk_size));
    }
    std::string emitted;
    for (const std::string& chunk : FilterChunks({stop_string}, chunks)) emitted += chunk;
    ASSERT_EQ(emitted, text.substr(0, text.find(stop_string)) + "|");
  }
}

// Returns `output` truncated at `stop_string`. Each token is one character.
GenerationResult::Output TruncateAtStopString(GenerationResult::Output output,
                                              const std::string& stop_string) {
  const size_t offset = output.text.find(stop_string);
  if (offset == std::string::npos) return output;
  output.text.resize(offset);
  output.tokens.resize(offset + stop_string.size());
  output.logprobs.resize(offset + stop_string.size());
  output.finish_reason = FinishReason::kStop;
  return output;
}

// The parameter is the number of iterations before the scheduler receives the match.
class StopStringFeedbackTest : public testing::TestWithParam<int> {
 protected:
  const Tokenizer* const tokenizer_ = &GetTestTokenizer();
};

TEST_P(StopStringFeedbackTest, EachSequenceEndsAtItsOwnMatchAndLaterTokensAreNotCounted) {
  RequestParams params = MakeParams(20, 60, 1);
  params.num_sequences = 3;
  params.sampling.temperature = 1;
  GenerationResult expected = ComputeSoloResult(params, tokenizer_);
  params.stop_strings = {expected.outputs[0].text.substr(20, 3)};
  int num_expected_tokens = 0;
  for (GenerationResult::Output& output : expected.outputs) {
    output = TruncateAtStopString(output, params.stop_strings[0]);
    num_expected_tokens += std::ssize(output.tokens);
  }

  for (const int max_steps_in_flight : {1, 2}) {
    for (const int max_speculative_batch_tokens : {0, 16}) {
      SchedulerOptions options = MakeOptions(100);
      options.max_speculative_batch_tokens = max_speculative_batch_tokens;
      SchedulerFixture fixture(options, max_steps_in_flight, tokenizer_);
      fixture.scheduler.set_feedback_delay(GetParam());
      const RecordedResponse& response = fixture.scheduler.RunRequest(params);
      EXPECT_EQ(response.final_status, absl::OkStatus());
      EXPECT_EQ(response.result, expected);
      EXPECT_EQ(response.usage.num_output_tokens, num_expected_tokens);
      EXPECT_EQ(fixture.GetStats().totals.num_generated_tokens, num_expected_tokens);
      EXPECT_EQ(fixture.GetStats().totals.num_completed_requests, 1);
    }
  }
}

TEST_P(StopStringFeedbackTest, TokensAfterTheMatchAreNotCachedInThePartialBlock) {
  SchedulerFixture fixture(MakeOptions(100), /*max_steps_in_flight=*/1, tokenizer_);
  fixture.scheduler.set_feedback_delay(GetParam());
  RequestParams params = MakeParams(17, 14, 1);
  const GenerationResult::Output untruncated_output =
      ComputeSoloResult(params, tokenizer_).outputs[0];
  params.stop_strings = {untruncated_output.text.substr(0, 4)};
  ASSERT_EQ(fixture.scheduler.RunRequest(params).usage.num_output_tokens, 4);

  params.prompt.append_range(untruncated_output.tokens);
  EXPECT_EQ(fixture.scheduler.RunRequest(params).usage.num_cached_tokens, 17 + 4 - 1);
}

TEST_P(StopStringFeedbackTest, ASamplingFailureAfterAMatchDoesNotFailTheOtherSequences) {
  // Every token is banned after token 5, which is also the stop string.
  RequestParams params = {.prompt = {1}, .max_tokens = 60, .num_sequences = 8};
  params.sampling.temperature = 1;
  for (TokenId token = 0; token < FakeRunner::kVocabSize; ++token) {
    params.bad_words.push_back(FakeRunner::DecodeTokens(std::vector{5, token}));
  }
  SchedulerFixture fixture(MakeOptions(100), /*max_steps_in_flight=*/2, tokenizer_);
  fixture.scheduler.set_feedback_delay(GetParam());
  EXPECT_ERROR(*fixture.scheduler.RunRequest(params).final_status, kInternal, "bans every token");

  params.stop_strings = {tokenizer_->Decode(std::vector{5}, /*skip_special_tokens=*/true)};
  const RecordedResponse& response = fixture.scheduler.RunRequest(params);
  EXPECT_EQ(response.final_status, absl::OkStatus());
  EXPECT_EQ(response.result, ComputeSoloResult(params, tokenizer_));
}

INSTANTIATE_TEST_SUITE_P(Delays, StopStringFeedbackTest, testing::Values(0, 1, 5));

}  // namespace
}  // namespace caravan
