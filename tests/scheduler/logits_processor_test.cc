#include "scheduler/logits_processor.h"

#include <cmath>
#include <map>
#include <ranges>

#include "tests/scheduler/fake_runner.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::Pair;

using AdjustmentMap = std::map<TokenId, std::pair<float, float>>;

constexpr int kLargeVocabSize = 1 << 17;

// Each token's text is its id in decimal.
const VocabularyIndex& GetLargeVocabulary() {
  static const VocabularyIndex vocabulary([] {
    std::vector<VocabularyToken> tokens(kLargeVocabSize);
    for (TokenId id = 0; id < kLargeVocabSize; ++id) tokens[id].bytes = std::to_string(id);
    return tokens;
  }());
  return vocabulary;
}

std::vector<TokenId> MakeDistinctTokens(int num_tokens) {
  return std::ranges::to<std::vector>(std::views::iota(0, num_tokens));
}

// Returns the penalty and bias of each adjusted token below FakeRunner::kVocabSize, for the
// position after `output_tokens` and `draft_tokens`.
AdjustmentMap ComputeAdjustments(RequestParams params, const std::vector<TokenId>& output_tokens,
                                 const std::vector<TokenId>& draft_tokens = {},
                                 const VocabularyIndex& vocabulary = FakeRunner::GetVocabulary()) {
  params.logits_state = LogitsState::Create(params, vocabulary);
  LogitsProcessor processor(params);
  for (const TokenId token : output_tokens) processor.RecordOutputToken(token);
  Batch batch = {.tokens = {0},
                 .samples = {{.token_index = static_cast<int>(draft_tokens.size())}}};
  batch.tokens.append_range(draft_tokens);
  AdjustmentWriter writer(batch);
  processor.AdjustSample(0, std::ssize(output_tokens) + std::ssize(draft_tokens), writer);

  AdjustmentMap adjustment_by_token;
  for (TokenId id = 0; id < FakeRunner::kVocabSize; ++id) {
    const auto [token, penalty, bias] = ResolveAdjustment(batch, batch.samples.front(), id);
    if (penalty != 1 || bias != 0) adjustment_by_token[token] = {penalty, bias};
  }
  return adjustment_by_token;
}

auto IsBan(TokenId token) { return Pair(token, Pair(1, -INFINITY)); }

TEST(LogitsProcessorTest, ARequestWithoutAdjustmentsHasNoState) {
  const RequestParams params = {.prompt = {1}, .stop_tokens = {2}, .sampling = {.top_p = 0.5}};
  EXPECT_EQ(LogitsState::Create(params, FakeRunner::GetVocabulary()), nullptr);
  EXPECT_EQ(LogitsState::EstimateHeapBytes(params, FakeRunner::kVocabSize), 0);
  EXPECT_FALSE(LogitsProcessor(params).is_enabled());
}

TEST(LogitsProcessorTest, OnlyTheRepetitionPenaltyAppliesToPromptTokens) {
  RequestParams params = {.prompt = {1, 2, 1, 5},
                          .sampling = {.repetition_penalty = 2,
                                       .presence_penalty = 0.5,
                                       .frequency_penalty = 0.25,
                                       .logit_bias = {{3, 10}, {4, -1}, {5, 7}}}};
  const AdjustmentMap expected = {
      {1, {2, 0}}, {2, {2, -0.75}}, {3, {2, 9}}, {4, {1, -1}}, {5, {2, 7}}};
  EXPECT_EQ(ComputeAdjustments(params, {2, 3, 3}), expected);

  // A long prompt's tokens are in a bitmask.
  params.prompt.append_range(std::views::iota(100, 100 + LogitsState::kMaxPromptAdjustments));
  EXPECT_EQ(ComputeAdjustments(params, {2, 3, 3}, {}, GetLargeVocabulary()), expected);
}

TEST(LogitsProcessorTest, StopTokensAreBannedUntilMinTokens) {
  const RequestParams params = {
      .prompt = {1}, .min_tokens = 2, .stop_tokens = {7, 7}, .sampling = {.logit_bias = {{7, 3}}}};
  EXPECT_THAT(ComputeAdjustments(params, {2}), ElementsAre(IsBan(7)));
  EXPECT_THAT(ComputeAdjustments(params, {2, 3}), ElementsAre(Pair(7, Pair(1, 3))));
}

TEST(LogitsProcessorTest, OnlyTheTokenThatWouldCompleteABadWordIsBanned) {
  const RequestParams params = {.prompt = {1}, .bad_words = {"bcd", "j"}};
  EXPECT_THAT(ComputeAdjustments(params, {}), ElementsAre(IsBan(9)));
  EXPECT_THAT(ComputeAdjustments(params, {2}), ElementsAre(IsBan(3), IsBan(9)));
}

TEST(LogitsProcessorTest, DraftTokensExtendABadWord) {
  const RequestParams params = {.prompt = {0}, .bad_words = {"bcde"}};
  EXPECT_THAT(ComputeAdjustments(params, {1}, {2, 3}), ElementsAre(IsBan(4)));
  EXPECT_THAT(ComputeAdjustments(params, {1, 2, 3}, {0}), ElementsAre());
}

TEST(LogitsProcessorTest, DraftTokensArePenalizedLikeRecordedTokens) {
  const RequestParams params = {.prompt = {0},
                                .sampling = {.repetition_penalty = 1.3F,
                                             .presence_penalty = 0.7F,
                                             .frequency_penalty = 0.1F,
                                             .logit_bias = {{3, 0.3F}}}};
  EXPECT_EQ(ComputeAdjustments(params, {1, 2}, {2, 3, 0, 3}),
            ComputeAdjustments(params, {1, 2, 2, 3, 0, 3}));
}

// The largest prompt and lists that the server accepts. Every word matches the end of the prompt,
// except for its last five digits.
RequestParams MakeLargestParams() {
  RequestParams params = {.prompt = MakeDistinctTokens(100'000),
                          .min_tokens = 100,
                          .num_sequences = kMaxSequencesPerRequest,
                          .sampling = {.repetition_penalty = 2}};
  params.prompt.append_range(std::views::repeat(7, 1024));
  for (TokenId token = 20'000; token < 21'024; ++token) {
    params.bad_words.push_back(std::string(1019, '7') + std::to_string(token));
    params.sampling.logit_bias.emplace_back(token + 5000, 1);
    params.stop_tokens.push_back(token + 10'000);
  }
  params.logits_state = LogitsState::Create(params, GetLargeVocabulary());
  return params;
}

TEST(LogitsProcessorTest, ASequencesMemoryAndBatchDataDoNotGrowWithThePromptOrTheLists) {
  const RequestParams params = MakeLargestParams();
  Batch batch = {.tokens = {7}, .samples = std::vector<SamplingRequest>(params.num_sequences)};
  AdjustmentWriter writer(batch);
  for (int i = 0; i < params.num_sequences; ++i) {
    LogitsProcessor processor(params);
    processor.RecordOutputToken(7);
    processor.AdjustSample(i, /*output_index=*/1, writer);
    EXPECT_LT(processor.CountHeapBytes(), 256);
  }
  // The request's biases, bans and penalty bitmask, and each sequence's token and allowed tokens.
  EXPECT_EQ(batch.adjustments.size(), 2 * 1024 + params.num_sequences);
  EXPECT_EQ(batch.token_bitmasks.size(),
            (1 + params.num_sequences) * GetBitmaskWordCount(kLargeVocabSize));
  EXPECT_EQ(ResolveAdjustment(batch, batch.samples.back(), 20'500).bias, -INFINITY);
  EXPECT_EQ(ResolveAdjustment(batch, batch.samples.back(), 99'999).penalty, 2);
  EXPECT_EQ(ResolveAdjustment(batch, batch.samples.back(), 100'000).penalty, 1);
}

TEST(LogitsProcessorTest, SequencesWithoutAPartialMatchShareOneBitmask) {
  RequestParams params = {.prompt = {0}, .bad_words = {"bc", "j"}};
  params.logits_state = LogitsState::Create(params, FakeRunner::GetVocabulary());
  Batch batch = {.tokens = {0}, .samples = std::vector<SamplingRequest>(3)};
  AdjustmentWriter writer(batch);
  for (int i = 0; i < 3; ++i) LogitsProcessor(params).AdjustSample(i, /*output_index=*/0, writer);
  EXPECT_EQ(batch.token_bitmasks.size(), 1);
}

TEST(LogitsProcessorTest, EstimatesAreUpperBoundsOfTheHeapBytes) {
  RequestParams small_params = {.prompt = {1, 2}, .min_tokens = 1, .stop_tokens = {3}};
  small_params.bad_words = {"12", "345"};
  small_params.sampling = {.repetition_penalty = 2, .logit_bias = {{4, 1}}};
  small_params.logits_state = LogitsState::Create(small_params, GetLargeVocabulary());
  for (const RequestParams& params : {small_params, MakeLargestParams()}) {
    EXPECT_LE(params.logits_state->CountHeapBytes(),
              LogitsState::EstimateHeapBytes(params, kLargeVocabSize));
    LogitsProcessor processor(params);
    int64_t max_bytes = LogitsProcessor::EstimateInitialHeapBytes(params);
    for (const TokenId token : MakeDistinctTokens(5000)) {
      ASSERT_LE(processor.CountHeapBytes(), max_bytes) << "after " << token << " tokens";
      processor.RecordOutputToken(token);
      max_bytes += LogitsProcessor::EstimateHeapBytesPerOutputToken(params);
    }
  }
}

}  // namespace
}  // namespace caravan
