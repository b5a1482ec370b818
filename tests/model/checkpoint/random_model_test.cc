#include "model/checkpoint/random_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "base/numbers.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"
#include "tests/model/checkpoint/tensor_values.h"
#include "tests/model/checkpoint/test_models.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;

RandomModelOptions MakeTinyOptions(RandomModelOptions options = {}) {
  options.config_json = GetShapeConfigJson("tiny").value();
  return options;
}

std::vector<float> GenerateLmHeadWeights(const RandomModelOptions& options) {
  const TempDirectory directory;
  EXPECT_OK(WriteRandomModel(options, directory.path()));
  const auto checkpoint = Checkpoint::Open(directory.path()).value();
  return ReadTensorValues(checkpoint->GetMatrix("lm_head.weight", 503, 128).value());
}

TEST(RandomModelTest, WeightsDependOnSeedButNotOnShardCount) {
  const std::vector<float> weights = GenerateLmHeadWeights(MakeTinyOptions());
  EXPECT_TRUE(GenerateLmHeadWeights(MakeTinyOptions({.num_shards = 2})) == weights);
  EXPECT_TRUE(GenerateLmHeadWeights(MakeTinyOptions({.num_shards = 21})) == weights);
  EXPECT_FALSE(GenerateLmHeadWeights(MakeTinyOptions({.seed = 1})) == weights);
}

// If this hash changes, regenerate the reference data with tests/model/make_reference.py.
TEST(RandomModelTest, WeightsAreBitwiseIdenticalOnEveryPlatform) {
  uint64_t hash = 0;
  for (const float value : GenerateLmHeadWeights(MakeTinyOptions({.dtype = DType::kFp32}))) {
    hash = Mix64(hash ^ std::bit_cast<uint32_t>(value));
  }
  EXPECT_EQ(hash, 12877148422683838676U);
}

TEST(RandomModelTest, Bf16AndFp16WeightsRoundToNearest) {
  const std::vector<float> fp32_weights =
      GenerateLmHeadWeights(MakeTinyOptions({.dtype = DType::kFp32}));
  const std::vector<float> bf16_weights =
      GenerateLmHeadWeights(MakeTinyOptions({.dtype = DType::kBf16}));
  const std::vector<float> fp16_weights =
      GenerateLmHeadWeights(MakeTinyOptions({.dtype = DType::kFp16}));
  for (int i = 0; i < fp32_weights.size(); ++i) {
    ASSERT_EQ(bf16_weights[i], FromBf16(ToBf16(fp32_weights[i])));
    const float half_ulp = std::ldexp(1.0F, std::max(std::ilogb(fp32_weights[i]), -14) - 11);
    ASSERT_NEAR(fp16_weights[i], fp32_weights[i], half_ulp);
  }
}

TEST(RandomModelTest, TokenizerCoversVocabularyAndLastIdIsEos) {
  const Json tokenizer = ReadJsonFile(GetTinyModelDirectory() / "tokenizer.json").value();
  const Json& vocab = tokenizer["model"]["vocab"];
  EXPECT_EQ(vocab.size(), 503);
  EXPECT_EQ(vocab["A"], 'A');
  EXPECT_EQ(vocab["Ġ"], ' ');
  EXPECT_EQ(vocab["ÿ"], 255);
  EXPECT_EQ(tokenizer["model"]["merges"].size(), 503 - 257);
  EXPECT_EQ(tokenizer["added_tokens"][0]["id"], 502);
  EXPECT_THAT(LoadModelConfig(GetTinyModelDirectory()).value().eos_token_ids, ElementsAre(502));
}

TEST(RandomModelTest, ShapesMatchPublishedParameterCounts) {
  const auto count_parameters = [](const char* shape) {
    const ModelConfig config = ParseModelConfig(GetShapeConfigJson(shape).value()).value();
    const int num_norms = 2 * config.num_layers + 1;
    return config.CountMatrixParameters() + num_norms * config.hidden_size;
  };
  EXPECT_EQ(count_parameters("135M"), 134'515'008);
  EXPECT_EQ(count_parameters("1.1B"), 1'100'048'384);
  EXPECT_EQ(count_parameters("8B"), 8'030'261'248);
  EXPECT_ERROR(GetShapeConfigJson("70B"), kInvalidArgument, "the shapes are");
}

TEST(RandomModelTest, DoesNotOverwriteExistingModel) {
  const TempDirectory directory;
  ASSERT_OK(WriteFile(directory.path() / "config.json", "original"));
  EXPECT_ERROR(WriteRandomModel(MakeTinyOptions(), directory.path()), kAlreadyExists,
               "already contains");
  EXPECT_EQ(ReadFile(directory.path() / "config.json").value(), "original");
}

TEST(RandomModelTest, InvalidOptionsWriteNoFiles) {
  const TempDirectory directory;
  EXPECT_ERROR(WriteRandomModel(MakeTinyOptions({.num_shards = 0}), directory.path()),
               kInvalidArgument, "from 1 to 21");
  EXPECT_ERROR(WriteRandomModel(MakeTinyOptions({.num_shards = 22}), directory.path()),
               kInvalidArgument, "from 1 to 21");
  Json config = Json::parse(MakeTinyOptions().config_json);
  config["vocab_size"] = 256;
  EXPECT_ERROR(WriteRandomModel({.config_json = config.dump()}, directory.path()), kInvalidArgument,
               "at least 257");
  config["quantization_config"] = {{"quant_method", "fp8"}};
  EXPECT_ERROR(WriteRandomModel({.config_json = config.dump()}, directory.path()), kInvalidArgument,
               "remove quantization_config");
  EXPECT_TRUE(std::filesystem::is_empty(directory.path()));
}

}  // namespace
}  // namespace caravan
