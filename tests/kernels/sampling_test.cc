#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/numbers.h"
#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

constexpr float kBanBias = -INFINITY;

// Samples once from the single row of `logits` for each sample of `sampling_inputs`, of which only
// the samples, adjustments and bitmasks are used.
std::vector<SampleResult> RunSamplingBatch(const DeviceVariant& variant, const HostMatrix& logits,
                                           const Batch& sampling_inputs) {
  ModelShape shape = MakeTestShape();
  shape.vocab_size = logits.num_columns;
  DeviceHarness device(variant, shape);
  // A matrix's column count must be a multiple of 8.
  HostMatrix padded_logits = logits;
  padded_logits.num_columns = (logits.num_columns + 7) / 8 * 8;
  padded_logits.values.resize(padded_logits.num_columns, 1e6F);
  const Matrix zeros = device.LoadMatrix(
      {1, padded_logits.num_columns, std::vector(padded_logits.num_columns, -0.0F)});
  const Vector bias = device.LoadVector(padded_logits);
  const Fp32Tensor device_logits = device.AllocateFp32Tensor(padded_logits.num_columns);

  Batch batch = MakeSequentialBatch(std::ssize(sampling_inputs.samples), 16);
  std::ranges::fill(batch.tokens, 0);
  batch.samples = sampling_inputs.samples;
  batch.adjustments = sampling_inputs.adjustments;
  batch.token_bitmasks = sampling_inputs.token_bitmasks;
  return device.RunStep(
      batch,
      [&](StepContext& step) {
        device->EmbedTokens(step, zeros, 0, /*scale=*/1, device_logits.Slice(step.num_tokens));
        device->AddBias(step, bias, device_logits.Slice(step.num_tokens));
      },
      [&](StepContext& step) {
        device->SampleTokens(
            step, {device_logits.data, step.num_samples, logits.num_columns, device_logits.stride},
            0);
      });
}

// Applies `adjustments` to each of `requests`.
std::vector<SampleResult> RunSampling(const DeviceVariant& variant, const HostMatrix& logits,
                                      std::vector<SamplingRequest> requests,
                                      const std::vector<LogitAdjustment>& adjustments = {}) {
  for (SamplingRequest& request : requests) {
    request.adjustments.request_range.num_adjustments = std::ssize(adjustments);
  }
  return RunSamplingBatch(variant, logits, {.samples = requests, .adjustments = adjustments});
}

TokenId SampleGreedy(const DeviceVariant& variant, const std::vector<float>& logits,
                     const std::vector<LogitAdjustment>& adjustments = {}) {
  const HostMatrix row = {1, static_cast<int>(logits.size()), logits};
  return RunSampling(variant, row, {SamplingRequest{}}, adjustments).front().chosen.token;
}

// Returns each token's probability under the sampling parameters of `request`.
std::vector<double> ComputeReferenceProbs(const std::vector<float>& logits,
                                          const SamplingRequest& request) {
  std::vector<float> sorted_logits = logits;
  std::ranges::sort(sorted_logits, std::greater());
  const auto get_unnormalized_prob = [&](double logit) {
    return std::exp((logit - sorted_logits.front()) / request.temperature);
  };
  float threshold = request.top_k > 0 ? sorted_logits[request.top_k - 1] : sorted_logits.back();
  if (request.top_p < 1) {
    double remaining_mass = 0;
    for (const float logit : sorted_logits) {
      remaining_mass += logit >= threshold ? request.top_p * get_unnormalized_prob(logit) : 0;
    }
    for (int rank = 0; remaining_mass > 0; ++rank) {
      remaining_mass -= get_unnormalized_prob(threshold = sorted_logits[rank]);
    }
  }
  std::vector<double> probs;
  probs.reserve(logits.size());
  for (const float logit : logits) {
    probs.push_back(logit >= threshold && get_unnormalized_prob(logit) >= request.min_p
                        ? get_unnormalized_prob(logit)
                        : 0);
  }
  const double total_mass = std::reduce(probs.begin(), probs.end());
  for (double& prob : probs) prob /= total_mass;
  return probs;
}

using SamplingTest = DeviceTest;

TEST_P(SamplingTest, GreedyBreaksTiesByLowestTokenId) {
  for (const int vocab_size : {3, 64, 65, 1001}) {
    std::vector<float> logits(vocab_size, -5);
    logits[vocab_size - 1] = -2;
    EXPECT_EQ(SampleGreedy(GetParam(), logits), vocab_size - 1);
    logits[vocab_size / 2] = -2;
    EXPECT_EQ(SampleGreedy(GetParam(), logits), vocab_size / 2);
  }
}

TEST_P(SamplingTest, LogitAdjustmentsApplyPenaltyBiasAndBan) {
  EXPECT_EQ(SampleGreedy(GetParam(), {4, 3, 1}, {{.token = 0, .penalty = 2}}), 1);
  EXPECT_EQ(SampleGreedy(GetParam(), {-2, -3, -9}, {{.token = 0, .penalty = 2}}), 1);
  EXPECT_EQ(SampleGreedy(GetParam(), {4, 3, 2}, {{.token = 2, .penalty = 2, .bias = 3.5}}), 2);
  EXPECT_EQ(SampleGreedy(GetParam(), {4, 3, 1}, {{0, 1, kBanBias}, {1, 1, kBanBias}}), 2);
  EXPECT_EQ(SampleGreedy(GetParam(), {4, 3}, {{0, 1, kBanBias}, {1, 1, kBanBias}}), kNoToken);
}

TEST_P(SamplingTest, EachAdjustmentStageOverridesEarlierStages) {
  constexpr int kOnlyToken0 = 0;
  constexpr int kAllButToken0 = 1;
  constexpr int kOnlyPadding = 2;
  const AdjustmentRange penalty_range = {0, 1};
  const AdjustmentRange bias_range = {1, 1};
  const std::vector<std::pair<SampleAdjustments, TokenId>> cases = {
      {{}, 0},
      {{.penalty_bitmask_offset = kOnlyToken0, .penalty = 4}, 1},
      {{.penalty_bitmask_offset = kOnlyToken0, .penalty = 4, .request_range = bias_range}, 0},
      {{.request_range = penalty_range, .sequence_range = bias_range}, 0},
      {{.request_range = bias_range, .sequence_range = penalty_range}, 1},
      {{.sequence_range = bias_range, .allowed_bitmask_offset = kAllButToken0}, 1},
      {{.allowed_bitmask_offset = kOnlyPadding}, kNoToken}};
  Batch batch = {.adjustments = {{.token = 0, .penalty = 2}, {.token = 0, .bias = 1}},
                 .token_bitmasks = {1, ~1, ~7}};
  for (const auto& [adjustments, expected] : cases) {
    batch.samples.push_back({.adjustments = adjustments});
  }
  const std::vector<SampleResult> results = RunSamplingBatch(GetParam(), {1, 3, {8, 7, 1}}, batch);
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(results[i].chosen.token, cases[i].second) << "case " << i;
  }
}

// kNumSamples exceeds the number of samples that a GPU adjusts concurrently.
LABELED_TEST_P(SamplingTest, BitmasksAreBitwiseEquivalentToAdjustments, kComputeSanitizerLabel) {
  constexpr int kVocabSize = 1091;
  constexpr int kNumWords = GetBitmaskWordCount(kVocabSize);
  constexpr int kNumSamples = 135;
  constexpr float kPenalty = 1.7F;
  const HostMatrix logits = HostMatrix::MakeRandom(1, kVocabSize, 1, 3);
  Batch bitmask_batch;
  Batch adjustment_batch;
  for (int i = 0; i < kNumSamples; ++i) {
    SamplingRequest sample = {.top_logprobs = 1,
                              .temperature = static_cast<float>(i % 3),
                              .top_p = i % 5 == 0 ? 0.8F : 1,
                              .uniform_sample = ToUniformFloat(Mix64(i))};
    const int offset = std::ssize(bitmask_batch.token_bitmasks);
    for (int word = offset; word < offset + 2 * kNumWords; ++word) {
      bitmask_batch.token_bitmasks.push_back(static_cast<BitmaskWord>(Mix64(word)));
    }
    sample.adjustments = {.penalty_bitmask_offset = offset,
                          .penalty = kPenalty,
                          .allowed_bitmask_offset = offset + kNumWords};
    bitmask_batch.samples.push_back(sample);

    sample.adjustments = {.sequence_range = {i * kVocabSize, kVocabSize}};
    adjustment_batch.samples.push_back(sample);
    const BitmaskWord* const words = &bitmask_batch.token_bitmasks[offset];
    for (TokenId token = 0; token < kVocabSize; ++token) {
      adjustment_batch.adjustments.push_back(
          {token, ContainsToken(words, token) ? kPenalty : 1,
           ContainsToken(words + kNumWords, token) ? 0 : kBanBias});
    }
  }
  const std::vector<SampleResult> results = RunSamplingBatch(GetParam(), logits, bitmask_batch);
  const std::vector<SampleResult> expected = RunSamplingBatch(GetParam(), logits, adjustment_batch);
  for (int i = 0; i < kNumSamples; ++i) {
    ASSERT_EQ(results[i].chosen, expected[i].chosen) << "sample " << i;
    ASSERT_EQ(results[i].top[0], expected[i].top[0]) << "sample " << i;
    const BitmaskWord* const allowed_bitmask =
        &bitmask_batch.token_bitmasks[(2 * i + 1) * kNumWords];
    ASSERT_TRUE(ContainsToken(allowed_bitmask, results[i].chosen.token)) << "sample " << i;
  }
}

TEST_P(SamplingTest, NonFiniteLogitReturnsNoToken) {
  for (const float non_finite_logit : {NAN, INFINITY, -INFINITY}) {
    for (const int index : {0, 70, 98}) {
      std::vector<float> logits(99, 1);
      logits[index] = non_finite_logit;
      EXPECT_EQ(SampleGreedy(GetParam(), logits), kNoToken)
          << non_finite_logit << " at index " << index;
    }
  }
}

LABELED_TEST_P(SamplingTest, SampledTokenMatchesInverseCdfOfFilteredDistribution,
               kComputeSanitizerLabel) {
  const std::vector<SamplingRequest> parameter_sets = {
      {.temperature = 1},
      {.temperature = 0.001F},
      {.temperature = 0.7F, .top_k = 5},
      {.temperature = 1e9F, .top_k = 40},
      {.temperature = 1, .top_p = 0.9F},
      {.temperature = 20, .top_p = 0.8F},
      {.temperature = 1, .top_p = 1e-6F},
      {.temperature = 2, .min_p = 0.1F},
      {.temperature = 1, .min_p = 1},
      {.temperature = 3, .top_k = 60, .top_p = 0.7F, .min_p = 0.3F}};
  std::vector<SamplingRequest> requests;
  for (SamplingRequest request : parameter_sets) {
    for (const float uniform_sample :
         {0.0F, 0.03F, 0.21F, 0.38F, 0.5F, 0.66F, 0.83F, 0.97F, 1 - 0x1p-24F}) {
      request.uniform_sample = uniform_sample;
      requests.push_back(request);
    }
  }
  for (const int vocab_size : {77, 5003}) {
    HostMatrix logits = HostMatrix::MakeRandom(1, vocab_size, vocab_size, 14);
    const std::vector<SampleResult> results = RunSampling(
        GetParam(), logits, requests, {{0, 1, kBanBias}, {vocab_size - 1, 1, kBanBias}});
    logits.values.front() = logits.values.back() = kBanBias;
    for (size_t i = 0; i < requests.size(); ++i) {
      const std::vector<double> probs = ComputeReferenceProbs(logits.values, requests[i]);
      const TokenId token = results[i].chosen.token;
      const double cdf_start = std::reduce(probs.begin(), probs.begin() + token);
      ASSERT_GT(probs.at(token), 0) << "request " << i;
      ASSERT_GE(requests[i].uniform_sample, cdf_start - 1e-5) << "request " << i;
      ASSERT_LE(requests[i].uniform_sample, cdf_start + probs[token] + 1e-5) << "request " << i;
    }
  }
}

TEST_P(SamplingTest, TopKAboveUnbannedTokenCountKeepsAllUnbannedTokens) {
  const std::vector<SampleResult> results =
      RunSampling(GetParam(), {1, 4, {0, -30, 0, 0}},
                  {{.temperature = 1e9F, .top_k = 3, .uniform_sample = 0.1F},
                   {.temperature = 1e9F, .top_k = 3, .uniform_sample = 0.9F}},
                  {{0, 1, kBanBias}, {3, 1, kBanBias}});
  EXPECT_EQ(results[0].chosen.token, 1);
  EXPECT_EQ(results[1].chosen.token, 2);
}

TEST_P(SamplingTest, EqualLogitsSampleUniformlyInLargeVocabulary) {
  constexpr int kLargeVocabSize = 1 << 17;
  HostMatrix logits = {1, kLargeVocabSize, std::vector<float>(kLargeVocabSize)};
  logits.values[0] = -0.0F;
  const std::vector<SampleResult> results =
      RunSampling(GetParam(), logits,
                  {{.top_logprobs = 2},
                   {.temperature = 1, .top_k = 3, .uniform_sample = 0.75F},
                   {.temperature = 1, .top_p = 0.5F, .uniform_sample = 1 - 0x1p-24F}});
  EXPECT_EQ(results[0].chosen.token, 0);
  EXPECT_EQ(results[0].top[1].token, 1);
  EXPECT_NEAR(results[0].chosen.logprob, -std::log(kLargeVocabSize), 1e-5);
  EXPECT_EQ(results[1].chosen.token, kLargeVocabSize / 4 * 3);
  EXPECT_EQ(results[2].chosen.token, kLargeVocabSize - 1);
}

LABELED_TEST_P(SamplingTest, LogprobsAreIndependentOfSamplingParameters, kComputeSanitizerLabel) {
  const HostMatrix logits = HostMatrix::MakeRandom(1, 3001, 1, 10);
  const std::vector<double> probs = ComputeReferenceProbs(logits.values, {.temperature = 1});
  std::vector<TokenId> ranking(logits.num_columns);
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::stable_sort(ranking, std::greater(), [&](TokenId token) { return probs[token]; });

  const std::vector<SamplingRequest> requests = {
      {.top_logprobs = 0},
      {.forced_token = 17, .top_logprobs = 3},
      {.top_logprobs = kMaxTopLogprobs, .temperature = 0.5F, .top_k = 2, .uniform_sample = 0.4F}};
  const std::vector<SampleResult> results =
      RunSampling(GetParam(), logits, requests, {{.token = 9, .bias = 100}});
  for (size_t i = 0; i < requests.size(); ++i) {
    const TokenId expected = i == 1 ? 17 : 9;
    EXPECT_EQ(results[i].chosen.token, expected);
    EXPECT_NEAR(results[i].chosen.logprob, std::log(probs[expected]), 1e-5);
    for (int rank = 0; rank < requests[i].top_logprobs; ++rank) {
      EXPECT_EQ(results[i].top[rank].token, ranking[rank]);
      EXPECT_NEAR(results[i].top[rank].logprob, std::log(probs[ranking[rank]]), 1e-5);
    }
  }
}

// A bias widens the range of the scores, so that thousands of distinct scores share a histogram
// bin.
TEST_P(SamplingTest, CutoffsAreExactAmongManyNearlyEqualScores) {
  constexpr int kVocabSize = 20000;
  HostMatrix logits = {1, kVocabSize};
  for (int i = 0; i < kVocabSize; ++i) logits.values.push_back(i * 7919 % kVocabSize * 0x1p-20F);
  for (const float outlier_bias : {0.0F, -1e6F}) {
    const std::vector<SamplingRequest> requests = {
        {.temperature = 1, .top_k = 3, .uniform_sample = 0.5F},
        {.temperature = 1, .top_p = 2.5F / kVocabSize, .uniform_sample = 0.5F},
        {.temperature = 1, .top_k = 10000, .top_p = 2.5F / 10000, .uniform_sample = 0.5F}};
    std::vector<TokenId> top_tokens;
    for (TokenId token = 0; token < kVocabSize; ++token) {
      if (token * 7919 % kVocabSize >= kVocabSize - 3) top_tokens.push_back(token);
    }
    for (const SampleResult& result :
         RunSampling(GetParam(), logits, requests, {{.token = 0, .bias = outlier_bias}})) {
      EXPECT_EQ(result.chosen.token, top_tokens[1]) << "bias " << outlier_bias;
    }
  }
}

TEST_P(SamplingTest, ResultIsBitwiseIdenticalForAnySampleCount) {
  const HostMatrix logits = HostMatrix::MakeRandom(1, 20000, 1, 6);
  const SamplingRequest request = {
      .top_logprobs = 5, .temperature = 2, .top_k = 9000, .top_p = 0.9F, .uniform_sample = 0.4F};
  const SampleResult expected = RunSampling(GetParam(), logits, {request}).front();
  for (const SampleResult& result : RunSampling(GetParam(), logits, std::vector(17, request))) {
    EXPECT_EQ(result.chosen, expected.chosen);
    for (int rank = 0; rank < 5; ++rank) EXPECT_EQ(result.top[rank], expected.top[rank]);
  }
}

TEST_ON_EVERY_DEVICE(SamplingTest);

}  // namespace
}  // namespace caravan
