#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/json.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/random_model.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

constexpr char kQueryModule[] = "model.layers.0.self_attn.q_proj";
constexpr char kDownModule[] = "model.layers.1.mlp.down_proj";

constexpr char kGptqConfig[] = R"({"quant_method": "gptq", "bits": 4, "group_size": 128})";
constexpr char kAwqConfig[] = R"({"quant_method": "awq", "bits": 4, "group_size": 128})";
constexpr char kFp8Config[] = R"({"quant_method": "fp8"})";
constexpr char kCompressedConfig[] = R"({
  "quant_method": "compressed-tensors", "format": "pack-quantized", "kv_cache_scheme": null,
  "sparsity_config": {}, "transform_config": {}, "ignore": ["lm_head"],
  "config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64}}}})";

// Keeps the order of the keys of `quantization_json`.
absl::StatusOr<ModelConfig> ParseWithQuantization(const std::string& quantization_json,
                                                  const char* key = "quantization_config") {
  return ParseModelConfig(
      absl::StrCat("{\"", key, "\": ", quantization_json, ", ",
                   Json::parse(GetShapeConfigJson("tiny").value()).dump().substr(1)));
}

absl::StatusOr<ModelConfig> ParsePatchedQuantization(const char* base, const std::string& patch) {
  Json json = Json::parse(base);
  json.merge_patch(Json::parse(patch));
  return ParseWithQuantization(json.dump());
}

TEST(QuantizationConfigTest, RejectsUnsupportedValuesByName) {
  struct Case {
    const char* base;
    std::string patch;
    const char* message;
  };
  const auto patch_group = [](const std::string& fields) {
    return R"({"config_groups": {"a": {)" + fields + "}}}";
  };
  const auto patch_weights = [&](const std::string& fields) {
    return patch_group(R"("weights": {)" + fields + "}");
  };
  const std::vector<Case> cases = {
      {kFp8Config, R"({"quant_method": "bitsandbytes"})", R"(not "bitsandbytes")"},
      {kFp8Config, R"({"quant_method": null})", "quant_method is missing"},
      {kFp8Config, R"({"fmt": "e5m2"})", "e5m2"},
      {kFp8Config, R"({"scale_fmt": "other"})", "scale_fmt"},
      {kFp8Config, R"({"activation_scheme": "other"})", "activation_scheme"},
      {kFp8Config, R"({"kv_cache_scheme": "static"})", "kv_cache_scheme"},
      {kFp8Config, R"({"weight_block_size": [128]})", "weight_block_size must be"},
      {kFp8Config, R"({"weight_block_size": [0, 128]})", "weight_block_size[0]"},
      {kFp8Config, R"({"weight_block_size": [16, 16]})", "multiple of 32, not 16"},
      {kAwqConfig, R"({"version": "GEMV"})", R"(version must be "gemm", not "GEMV")"},
      {kAwqConfig, R"({"backend": "llm-awq"})", "llm-awq"},
      {kAwqConfig, R"({"bits": 8})", "bits is 8"},

      {kGptqConfig, R"({"bits": 3})", "bits must be 4 or 8, not 3"},
      {kGptqConfig, R"({"bits": null})", "bits is missing"},
      {kGptqConfig, R"({"group_size": 0})", "group_size must be"},
      {kGptqConfig, R"({"group_size": 48})", "multiple of 32, not 48"},
      {kGptqConfig, R"({"checkpoint_format": "marlin"})", "marlin"},
      {kGptqConfig, R"({"is_marlin_format": true})", "is_marlin_format"},
      {kGptqConfig, R"({"method": "qqq"})", "qqq"},
      {kGptqConfig, R"({"pack_dtype": "int16"})", "pack_dtype"},
      {kGptqConfig, R"({"rotation": "hadamard"})", "rotation"},
      {kGptqConfig, R"({"dynamic": [1]})", "dynamic must be"},
      {kGptqConfig, R"({"dynamic": {"+:.*": {"bits": 2}}})", "bits must be 4 or 8, not 2"},
      {kGptqConfig, R"({"dynamic": {"+:.*": {"adapter": {"rank": 8}}}})", "adapter"},
      {kGptqConfig, R"({"dynamic": {"-:(": {}}})", "pattern \"(\" is invalid"},
      {kGptqConfig, R"({"dynamic": {"-:(.*)*(.*)*[#%]": {}}})", "match limit"},
      {kCompressedConfig, R"({"format": "nvfp4-pack-quantized"})", "nvfp4-pack-quantized"},
      {kCompressedConfig, R"({"format": "dense"})", "dense"},
      {kCompressedConfig, R"({"kv_cache_scheme": {"num_bits": 8}})", "kv_cache_scheme"},
      {kCompressedConfig, R"({"transform_config": {"config_groups": {}}})", "transform_config"},
      {kCompressedConfig, R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparse-24"},
      {kCompressedConfig, R"({"ignore": "lm_head"})", "ignore must be"},
      {kCompressedConfig, R"({"config_groups": null})", "config_groups is missing"},
      {kCompressedConfig, patch_group(R"("weights": null)"), "a.weights is missing"},
      {kCompressedConfig, patch_group(R"("output_activations": {"num_bits": 8})"),
       "output_activations"},
      {kCompressedConfig, patch_group(R"("input_activations": {"num_bits": 4})"),
       "input_activations.num_bits"},
      {kCompressedConfig, patch_weights(R"("num_bits": 2)"), "num_bits must be 4 or 8"},
      {kCompressedConfig, patch_weights(R"("type": "codebook")"), "codebook"},
      {kCompressedConfig, patch_weights(R"("type": "float")"), "num_bits is 4"},
      {kCompressedConfig, patch_weights(R"("type": "float", "num_bits": 8)"), "pack-quantized"},
      {kCompressedConfig, patch_weights(R"("strategy": "tensor_group")"), "tensor_group"},
      {kCompressedConfig, patch_weights(R"("strategy": "channel")"), "group_size is 64"},
      {kCompressedConfig, patch_weights(R"("dynamic": true)"), "weights.dynamic"}};
  for (const auto& [base, patch, message] : cases) {
    EXPECT_ERROR(ParsePatchedQuantization(base, patch), kInvalidArgument, message) << patch;
  }
  EXPECT_ERROR(ParseWithQuantization(R"({"bits": 4})", "quantization"), kInvalidArgument, "MLX");
}

TEST(QuantizationConfigTest, AcceptsCalibrationAndRuntimeKeys) {
  EXPECT_OK(ParsePatchedQuantization(kGptqConfig, R"({"damp_percent": 0.1, "desc_act": true,
      "is_marlin_format": false, "exllama_config": {"version": 1}, "meta": {"mse": 0}})"));
  EXPECT_OK(ParsePatchedQuantization(kAwqConfig, R"({"backend": "autoawq", "do_fuse": false})"));
  EXPECT_OK(ParsePatchedQuantization(kAwqConfig, R"({"zero_point": false})"));
  EXPECT_OK(ParsePatchedQuantization(
      kFp8Config, R"({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0})"));
  EXPECT_OK(
      ParsePatchedQuantization(kCompressedConfig, R"({"sparsity_config": {"format": "dense"}})"));
  EXPECT_EQ(
      ParseWithQuantization(kCompressedConfig, "compression_config").value().quantization.method,
      "compressed-tensors");
}

TEST(QuantizationConfigTest, ZeroPointsCarryOnlyForGptqModelUpToVersion77) {
  for (const auto& [quantizer, expected_carry] :
       {std::pair{R"("gptqmodel:0.9.1")", true},
        {R"(["optimum:1.24.0", "gptqmodel:7.7.0"])", true},
        {R"(["gptqmodel:7.14.0"])", false},
        {"[7]", false}}) {
    const auto config = ParsePatchedQuantization(
        kGptqConfig, absl::StrFormat(R"({"meta": {"quantizer": %s}})", quantizer));
    EXPECT_EQ(config.value().quantization.schemes.at(kDownModule).carries_zero_point_offset,
              expected_carry)
        << quantizer;
  }
}

TEST(QuantizationConfigTest, FirstMatchingDynamicRuleInFileOrderApplies) {
  const auto schemes =
      ParseWithQuantization(R"({"quant_method": "gptq", "bits": 4, "group_size": 128,
      "dynamic": {"model.layers.0.*q_proj": {"bits": 8}, "-:.*self_attn": {},
                  "+:mlp": {"bits": 8}, "+:.*down": {"group_size": -1}}})")
          .value()
          .quantization.schemes;
  EXPECT_EQ(schemes.at(kQueryModule).dtype, DType::kInt8);
  EXPECT_EQ(schemes.at(kQueryModule).group_size, 128);
  EXPECT_FALSE(schemes.contains("model.layers.1.self_attn.q_proj"));
  EXPECT_EQ(schemes.at(kDownModule).dtype, DType::kInt4);
  EXPECT_EQ(schemes.at(kDownModule).group_size, 0);
}

TEST(QuantizationConfigTest, NamePrecedesPatternWhichPrecedesClass) {
  const auto schemes = ParsePatchedQuantization(kCompressedConfig, R"({
      "ignore": ["re:.*(?<!q|n)_proj$", "lm_head"], "config_groups": {
        "b": {"targets": ["model.layers.0.self_attn.q_proj"], "weights": {"num_bits": 8},
              "format": "int-quantized", "input_activations": {"num_bits": 8}},
        "c": {"targets": ["re:.*q_proj"], "weights": {"num_bits": 4, "group_size": 32}}}})")
                           .value()
                           .quantization.schemes;
  EXPECT_EQ(schemes.size(), 4);
  EXPECT_EQ(schemes.at(kQueryModule),
            QuantizationScheme({.dtype = DType::kInt8, .quantizes_activations = true}));
  EXPECT_EQ(schemes.at("model.layers.1.self_attn.q_proj").group_size, 32);
  EXPECT_EQ(schemes.at(kDownModule).group_size, 64);
}

TEST(QuantizationConfigTest, SeparateFileAppliesOnlyIfConfigJsonDeclaresNone) {
  const TempDirectory directory;
  Json config = Json::parse(GetShapeConfigJson("tiny").value());
  ASSERT_OK(WriteFile(directory.path() / "config.json", config.dump()));
  ASSERT_OK(
      WriteFile(directory.path() / "quant_config.json",
                R"({"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMM"})"));
  EXPECT_EQ(LoadModelConfig(directory.path()).value().quantization.schemes.at(kDownModule),
            QuantizationScheme({.packing = WeightPacking::kAwq,
                                .dtype = DType::kInt4,
                                .group_size = 64,
                                .is_symmetric = false}));
  ASSERT_OK(WriteFile(directory.path() / "quant_config.json", R"({"w_bit": 3})"));
  EXPECT_ERROR(LoadModelConfig(directory.path()), kInvalidArgument, "quant_config.json: w_bit");
  config["quantization_config"] = Json::parse(kFp8Config);
  ASSERT_OK(WriteFile(directory.path() / "config.json", config.dump()));
  EXPECT_EQ(LoadModelConfig(directory.path()).value().quantization.method, "fp8");
}

}  // namespace
}  // namespace caravan
