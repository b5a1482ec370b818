#include <cmath>
#include <iostream>
#include <numeric>

#include "base/files.h"
#include "base/json.h"
#include "tests/model/checkpoint/test_models.h"
#include "tests/model/fixture_scoring.h"
#include "tests/model/reference_fixture.h"

namespace caravan {
namespace {

namespace fs = std::filesystem;

using DecoderTest = DeviceTest;

TEST_P(DecoderTest, EveryConfigVariantIsAsAccurateAsTransformersInBf16) {
  const std::vector<std::string> names = ListRandomModelFixtures();
  ASSERT_GE(names.size(), 40);
  for (const std::string& name : names) {
    const Json fixture = ReadFixture(name);
    const TempDirectory directory;
    WriteFixtureModel(fixture, directory.path());
    ExpectAsAccurateAsTransformers(
        name, fixture, ScoreFixture(directory.path(), fixture, {MakeSingleDeviceSet(GetParam())}));
  }
}

// Scores the first tokens of each fixture: a prefill chunk, and then one token at a time. The
// models share `device`, use the same block ids, and have their phases interleaved.
std::vector<std::vector<float>> ScoreInterleaved(Device& device,
                                                 const std::vector<std::string>& names) {
  std::vector<std::unique_ptr<LlamaDecoder>> decoders;
  std::vector<std::vector<TokenId>> tokens;
  for (const std::string& name : names) {
    const Json fixture = ReadFixture(name);
    const TempDirectory directory;
    WriteFixtureModel(fixture, directory.path());
    ModelOptions options = kModelOptions;
    if (name.starts_with("qwen")) options.weight_dtype = options.kv.dtype = DType::kInt8;
    decoders.push_back(LlamaDecoder::Load(LoadModelConfig(directory.path()).value(),
                                          *Checkpoint::Open(directory.path()).value(), options,
                                          device)
                           .value());
    EXPECT_OK(decoders.back()->AllocateKvCache(2));
    tokens.push_back(fixture["tokens"]);
  }
  std::vector<std::vector<float>> logprobs(names.size());
  std::vector<Batch> batches(names.size());
  for (int begin = 0, end = 30; end <= 36; begin = end++) {
    for (size_t i = 0; i < names.size(); ++i) {
      batches[i] = MakeScoringBatch(tokens[i], begin, end);
      EXPECT_OK(decoders[i]->SubmitForward(batches[i]));
    }
    for (size_t i = 0; i < names.size(); ++i) EXPECT_OK(decoders[i]->SubmitSampling(batches[i]));
    for (size_t i = 0; i < names.size(); ++i) EXPECT_OK(AppendLogprobs(*decoders[i], logprobs[i]));
  }
  return logprobs;
}

TEST_P(DecoderTest, TwoModelsWithSeparateKvPoolsShareOneDevice) {
  const std::vector<std::string> names = {"qwen3", "group4_head128_sharded"};
  const std::vector<std::vector<float>> interleaved_logprobs =
      ScoreInterleaved(*GetParam().create(), names);
  for (size_t i = 0; i < names.size(); ++i) {
    ASSERT_EQ(interleaved_logprobs[i].size(), 36);
    EXPECT_EQ(interleaved_logprobs[i], ScoreInterleaved(*GetParam().create(), {names[i]}).front())
        << names[i];
  }
}

TEST_ON_EVERY_DEVICE(DecoderTest);

using ShardedDecoderTest = testing::TestWithParam<int>;
LABEL_SUITE(ShardedDecoderTest, kShardedLabel);

// Shards sum in another order, which at worst changes every rounding to bf16.
TEST_P(ShardedDecoderTest, MatchesOneShardAndTransformers) {
  const int num_shards = GetParam();
  if (GetDeviceSetUnderTest().max_shards < num_shards) {
    GTEST_SKIP() << "max_shards is less than " << num_shards;
  }
  for (const std::string name :
       {"qwen3_twelve_kv_heads", "qwen2_twelve_heads",
        num_shards == 3 ? "large_epsilon_several_end_tokens" : "window_37"}) {
    const Json fixture = ReadFixture(name);
    const TempDirectory directory;
    WriteFixtureModel(fixture, directory.path());
    const std::vector<float> expected = ScoreFixture(directory.path(), fixture, {}).value();
    const std::vector<float> actual =
        ScoreFixture(directory.path(), fixture, {.num_shards = num_shards}).value();
    ExpectAsAccurateAsTransformers(name, fixture, actual);
    const double deviation = EstimateLogprobDeviation(fixture["config"]["num_hidden_layers"]);
    double squared_error = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i], 4 * deviation) << name << ", token " << i;
      squared_error += std::pow(actual[i] - expected[i], 2);
    }
    const double rms_error = std::sqrt(squared_error / expected.size());
    std::cout << "RMS difference " << rms_error << "\n";
    EXPECT_LT(rms_error, deviation) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(With, ShardedDecoderTest, testing::Values(2, 3, 4),
                         testing::PrintToStringParamName());

LABELED_TEST(TwoShardsTest, EveryDivisibleConfigVariantIsAsAccurateAsTransformersInBf16,
             kShardedLabel) {
  if (GetDeviceSetUnderTest().max_shards < 2) GTEST_SKIP() << "max_shards is less than 2";
  int num_variants = 0;
  for (const std::string& name : ListRandomModelFixtures()) {
    const Json fixture = ReadFixture(name);
    if (fixture["config"]["num_attention_heads"].get<int>() % 2 != 0) continue;
    const TempDirectory directory;
    WriteFixtureModel(fixture, directory.path());
    ExpectAsAccurateAsTransformers(name, fixture,
                                   ScoreFixture(directory.path(), fixture, {.num_shards = 2}));
    ++num_variants;
  }
  EXPECT_GE(num_variants, 36);
}

LABEL_SUITE(DefaultModelTest, kDefaultModelLabel);

TEST(DefaultModelTest, IsAsAccurateAsTransformersInBf16) {
  DEFAULT_MODEL_OR_SKIP(directory);
  const Json fixture = ReadFixture("default_model");
  ExpectAsAccurateAsTransformers(kDefaultModel, fixture, ScoreFixture(directory, fixture, {}));
}

void ExpectPerplexityWithinOnePercent(DType kv_dtype, DType weight_dtype) {
  DEFAULT_MODEL_OR_SKIP(directory);
  const Json fixture = ReadFixture("default_model");
  const auto logprobs =
      ScoreFixture(directory, fixture, {.kv_dtype = kv_dtype, .weight_dtype = weight_dtype});
  const auto compute_perplexity = [](const std::vector<float>& values) {
    return std::exp(-std::reduce(values.begin(), values.end()) / values.size());
  };
  EXPECT_NEAR(compute_perplexity(logprobs.value()) / compute_perplexity(fixture["logprobs"]), 1,
              0.01);
}

TEST(DefaultModelTest, Int8KvCacheMatchesPerplexityOfTransformers) {
  ExpectPerplexityWithinOnePercent(DType::kInt8, DType::kBf16);
}

TEST(DefaultModelTest, Int8WeightsMatchPerplexityOfTransformers) {
  ExpectPerplexityWithinOnePercent(DType::kBf16, DType::kInt8);
}

TEST(DecoderLoadTest, StoredLmHeadOverridesTiedEmbeddings) {
  Json fixture = ReadFixture("linear_rope_v4");
  const TempDirectory directory;
  WriteFixtureModel(fixture, directory.path());
  fixture["config"]["tie_word_embeddings"] = true;
  ASSERT_OK(WriteFile(directory.path() / "config.json", fixture["config"].dump()));
  ExpectAsAccurateAsTransformers("tied", fixture, ScoreFixture(directory.path(), fixture, {}));
}

TEST(DecoderLoadTest, ErrorNamesMissingTensor) {
  ModelConfig config = LoadModelConfig(GetTinyModelDirectory()).value();
  config.layer_attention.resize(++config.num_layers);
  const auto checkpoint = Checkpoint::Open(GetTinyModelDirectory()).value();
  const std::unique_ptr<Device> device = GetDeviceVariants().front().create();
  EXPECT_ERROR(LlamaDecoder::Load(config, *checkpoint, kModelOptions, *device), kNotFound,
               "model.layers.2.input_layernorm.weight");
}

}  // namespace
}  // namespace caravan
