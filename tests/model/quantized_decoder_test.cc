#include <string>

#include "tests/model/checkpoint/test_models.h"
#include "tests/model/fixture_scoring.h"

namespace caravan {
namespace {

Json ReadQuantizedReference(const std::string& name) {
  return ReadJsonFile(GetQuantizedFixtureDirectory(name) / "reference.json").value();
}

// A device is compared with a bf16 run of transformers that rounds the same activations as the
// device may: to fp8 on a GPU, and to int8 on a CPU. Dequantized weights meet 16-bit activations.
void ExpectFixturesMatchTransformers(const ScoringOptions& options) {
  const bool is_gpu = GetDeviceVariants().front().rounds_to_bf16;
  const char* error_key = is_gpu ? "fp8_inputs_mean_error" : "int8_inputs_mean_error";
  if (options.weight_dtype == DType::kBf16) error_key = "bf16_mean_error";
  const std::vector<std::string> names = ListQuantizedFixtures();
  ASSERT_GE(names.size(), 10);
  for (const std::string& name : names) {
    const Json reference = ReadQuantizedReference(name);
    ExpectAsAccurateAsTransformers(
        name, reference, ScoreFixture(GetQuantizedFixtureDirectory(name), reference, options),
        error_key);
  }
}

using QuantizedDecoderTest = DeviceTest;

TEST_P(QuantizedDecoderTest, EveryFormatIsAsAccurateAsTransformers) {
  ExpectFixturesMatchTransformers({MakeSingleDeviceSet(GetParam())});
}

TEST_ON_EVERY_DEVICE(QuantizedDecoderTest);

LABELED_TEST(QuantizedShardsTest, EveryFormatIsAsAccurateAsTransformers, kShardedLabel) {
  if (GetDeviceSetUnderTest().max_shards < 2) GTEST_SKIP() << "max_shards is less than 2";
  ExpectFixturesMatchTransformers({.num_shards = 2});
}

TEST(QuantizedLoadTest, DequantizedFormatsAreAsAccurateAsTransformersInBf16) {
  ExpectFixturesMatchTransformers({.weight_dtype = DType::kBf16});
}

absl::StatusOr<WeightPlan> PlanDirectory(const std::filesystem::path& directory,
                                         std::optional<DType> dtype) {
  return PlanWeights(LoadModelConfig(directory).value(), *Checkpoint::Open(directory).value(),
                     dtype);
}

// The types of the embeddings, a layer's four matrices and the LM head.
std::string LoadMatrixTypes(const std::filesystem::path& directory, std::optional<DType> dtype) {
  const ModelConfig config = LoadModelConfig(directory).value();
  const std::unique_ptr<Device> device = GetDeviceVariants().front().create();
  const Weights weights = Weights::Load(config, {config, {}}, *Checkpoint::Open(directory).value(),
                                        PlanDirectory(directory, dtype).value(), 1, *device)
                              .value();
  const Weights::Layer& layer = weights.layers.front();
  std::string names;
  for (const Matrix& matrix : {weights.embeddings, layer.qkv, layer.attention_output, layer.gate_up,
                               layer.down, weights.lm_head}) {
    const DType type = GetDTypeBits(matrix.format.dtype) == 16 ? DType::kBf16 : matrix.format.dtype;
    absl::StrAppend(&names, names.empty() ? "" : " ", GetDTypeName(type));
  }
  return names;
}

TEST(QuantizedLoadTest, EachMatrixHasTheRequestedOrStoredType) {
  EXPECT_EQ(LoadMatrixTypes(GetTinyModelDirectory(), {}), "bf16 bf16 bf16 bf16 bf16 bf16");
  EXPECT_EQ(LoadMatrixTypes(GetTinyModelDirectory(), DType::kInt4),
            "int8 int4 int4 int4 int4 int8");
  EXPECT_EQ(LoadMatrixTypes(GetTinyModelDirectory(), DType::kFp8), "fp8 fp8 fp8 fp8 fp8 fp8");
  const std::filesystem::path awq_directory = GetQuantizedFixtureDirectory("awq_qwen2");
  EXPECT_EQ(LoadMatrixTypes(awq_directory, {}), "bf16 int4 int4 int4 bf16 bf16");
  EXPECT_EQ(LoadMatrixTypes(awq_directory, DType::kInt4), "bf16 int4 int4 int4 bf16 bf16");
  EXPECT_EQ(LoadMatrixTypes(awq_directory, DType::kBf16), "bf16 bf16 bf16 bf16 bf16 bf16");
  // k_proj is unquantized, and gate_proj and up_proj have different group sizes.
  EXPECT_EQ(LoadMatrixTypes(GetQuantizedFixtureDirectory("gptq_v2_dynamic"), {}),
            "bf16 bf16 int8 int4 int4 int8");
  EXPECT_EQ(LoadMatrixTypes(GetQuantizedFixtureDirectory("llmcompressor_mixed"), {}),
            "int8 int4 int8 int4 int8 bf16");
}

TEST(QuantizedLoadTest, PlanCountsBytesAndRejectsRequantization) {
  const std::filesystem::path directory = GetQuantizedFixtureDirectory("llmcompressor_w4a16");
  constexpr int kNumLayerParameters = 64 * (2 * 64 + 2 * 32 + 3 * 96);
  constexpr int kNumVocabParameters = 32 * 64;
  const WeightPlan plan = PlanDirectory(directory, {}).value();
  EXPECT_EQ(plan.num_bytes, kNumLayerParameters / 2 + 2 * kNumVocabParameters);
  EXPECT_EQ(plan.description, "int4 weights (compressed-tensors)");
  EXPECT_EQ(PlanDirectory(directory, DType::kBf16).value().num_bytes,
            2 * (kNumLayerParameters + kNumVocabParameters));
  EXPECT_ERROR(PlanDirectory(directory, DType::kFp8), kInvalidArgument,
               "`weight_dtype` is fp8, but the checkpoint is already quantized to int4");
  EXPECT_ERROR(PlanDirectory(GetQuantizedFixtureDirectory("gptq_v2_dynamic"), DType::kInt4),
               kInvalidArgument, "quantized to int8 and int4 (gptq)");
}

// k_proj is unquantized, so the int8 weights of q_proj and v_proj are dequantized.
TEST(QuantizedLoadTest, PlanCountsDequantizedMatricesAsBf16) {
  constexpr int kNumBf16Parameters = 64 * (32 + 64 + 2 * 32);  // The embeddings and QKV.
  constexpr int kNumInt8Parameters = 64 * (64 + 32);           // o_proj and the LM head.
  constexpr int kNumInt4Parameters = 64 * 3 * 96;              // The MLP.
  EXPECT_EQ(PlanDirectory(GetQuantizedFixtureDirectory("gptq_v2_dynamic"), {}).value().num_bytes,
            2 * kNumBf16Parameters + kNumInt8Parameters + kNumInt4Parameters / 2);
}

TEST(QuantizedLoadTest, MlpShardsStartAtGroupsUnlessThereAreTooFew) {
  const ModelConfig config = LoadModelConfig(GetQuantizedFixtureDirectory("gptq_phi3")).value();
  const auto get_range = [&](Shard shard) {
    const Range range = ModelPartition(config, shard).intermediate;
    return std::pair(range.offset, range.length);
  };
  EXPECT_EQ(get_range({0, 2}), std::pair(0, 64));
  EXPECT_EQ(get_range({1, 2}), std::pair(64, 32));
  EXPECT_EQ(get_range({1, 4}), std::pair(24, 24));
}

}  // namespace
}  // namespace caravan
