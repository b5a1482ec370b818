#include "model/checkpoint/config.h"

#include <climits>
#include <ranges>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/json.h"
#include "spdlog/sinks/ostream_sink.h"
#include "spdlog/spdlog.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Returns a valid config.json in which `fields` are added or overridden.
std::string MakeConfigJson(const std::string& fields) {
  Json config = Json::parse(R"({
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1000,
    "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3,
    "num_attention_heads": 8, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    "rope_theta": 500000})");
  config.update(Json::parse("{" + fields + "}"));
  return config.dump();
}

ModelConfig ParseConfigFields(const std::string& fields) {
  return ParseModelConfig(MakeConfigJson(fields)).value();
}

std::vector<float> ParseRopeFrequencies(const std::string& fields) {
  return ParseConfigFields(fields).rope.frequencies;
}

std::string CaptureParseLog(const std::string& fields) {
  std::ostringstream log;
  auto& sinks = spdlog::default_logger()->sinks();
  sinks.push_back(std::make_shared<spdlog::sinks::ostream_sink_st>(log));
  EXPECT_OK(ParseModelConfig(MakeConfigJson(fields)));
  sinks.pop_back();
  return log.str();
}

const std::string kLlama3ScalingFields =
    R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
    "high_freq_factor": 4, "original_max_position_embeddings": 8192)";

TEST(ConfigTest, MissingFieldsUseTransformersDefaults) {
  const ModelConfig config = ParseConfigFields(R"("head_dim": null)");
  EXPECT_EQ(config.vocab_size, 1000);
  EXPECT_EQ(config.hidden_size, 512);
  EXPECT_EQ(config.intermediate_size, 1024);
  EXPECT_EQ(config.num_layers, 3);
  EXPECT_EQ(config.num_heads, 8);
  EXPECT_EQ(config.num_kv_heads, 8);
  EXPECT_EQ(config.head_size, 64);
  EXPECT_EQ(config.context_length, 4096);
  EXPECT_EQ(config.rms_norm_epsilon, 1e-5F);
  EXPECT_FALSE(config.has_tied_embeddings);
}

TEST(ConfigTest, ExplicitFieldsOverrideDefaults) {
  const ModelConfig config = ParseConfigFields(
      R"("head_dim": 128, "num_key_value_heads": 2, "tie_word_embeddings": true)");
  EXPECT_EQ(config.head_size, 128);
  EXPECT_EQ(config.rope.num_pairs(), 64);
  EXPECT_EQ(config.num_kv_heads, 2);
  EXPECT_TRUE(config.has_tied_embeddings);
}

TEST(ConfigTest, CountsMatrixParameters) {
  const std::string fields = R"("head_dim": 128, "num_key_value_heads": 2)";
  const ModelConfig config = ParseConfigFields(fields);
  EXPECT_EQ(config.GetQuerySize(), 1024);
  EXPECT_EQ(config.GetKvSize(), 256);
  // Three layers, each with q_proj, o_proj, k_proj, v_proj and three MLP matrices.
  constexpr int kNumDecoderParameters = 3 * 512 * (2 * 1024 + 2 * 256 + 3 * 1024);
  EXPECT_EQ(config.CountDecoderParameters(), kNumDecoderParameters);
  EXPECT_EQ(config.CountGemmParameters(), kNumDecoderParameters + 512'000);
  EXPECT_EQ(config.CountMatrixParameters(), kNumDecoderParameters + 2 * 512'000);
  const ModelConfig tied_config = ParseConfigFields(fields + R"(, "tie_word_embeddings": true)");
  EXPECT_EQ(tied_config.CountGemmParameters(), kNumDecoderParameters + 512'000);
  EXPECT_EQ(tied_config.CountMatrixParameters(), kNumDecoderParameters + 512'000);
}

TEST(ConfigTest, RopeFrequenciesMatchTransformers) {
  const std::vector<float> unscaled = ParseRopeFrequencies("");
  const std::vector<float> linear =
      ParseRopeFrequencies(R"("rope_scaling": {"type": "linear", "factor": 4})");
  const std::vector<float> llama3 =
      ParseRopeFrequencies(R"("rope_scaling": {)" + kLlama3ScalingFields + "}");
  EXPECT_EQ(unscaled[0], 1);
  EXPECT_FLOAT_EQ(unscaled[16], 1.41421345e-03F);
  EXPECT_FLOAT_EQ(linear[16], 3.53553361e-04F);
  EXPECT_FLOAT_EQ(llama3[14], 3.21144611e-03F);  // Unchanged.
  EXPECT_FLOAT_EQ(llama3[16], 5.24846022e-04F);  // Interpolated.
  EXPECT_FLOAT_EQ(llama3[18], 7.78465546e-05F);  // Divided by the factor.
}

TEST(ConfigTest, Transformers4And5FormatsYieldEqualFrequencies) {
  const auto parse_v5_format = [](const std::string& scaling) {
    return ParseRopeFrequencies(R"("rope_theta": null, "dtype": "bfloat16",
                   "rope_parameters": {"rope_theta": 500000, )" +
                                scaling + "}");
  };
  const std::string linear = R"("rope_type": "linear", "factor": 2)";
  EXPECT_EQ(parse_v5_format(R"("rope_type": "default")"),
            ParseRopeFrequencies(R"("rope_scaling": null)"));
  EXPECT_EQ(parse_v5_format(linear),
            ParseRopeFrequencies(R"("rope_scaling": {"type": "linear", "factor": 2})"));
  EXPECT_EQ(parse_v5_format(linear), ParseRopeFrequencies(R"("rope_scaling": {)" + linear + "}"));
  EXPECT_EQ(parse_v5_format(kLlama3ScalingFields),
            ParseRopeFrequencies(R"("rope_scaling": {)" + kLlama3ScalingFields + "}"));
}

TEST(ConfigTest, MissingRopeThetaUsesLlama2DefaultAndWarns) {
  EXPECT_EQ(ParseRopeFrequencies(R"("rope_theta": null)"),
            ParseRopeFrequencies(R"("rope_theta": 10000)"));
  EXPECT_THAT(CaptureParseLog(R"("rope_theta": null)"), HasSubstr("no rope_theta"));
  EXPECT_EQ(CaptureParseLog(R"("rope_theta": 10000)"), "");
}

std::string FormatModelTypeFields(const std::string& model_type) {
  return R"("architectures": null, "model_type": ")" + model_type + R"(", )";
}

TEST(ConfigTest, LayerWindowSizesMatchTransformers) {
  constexpr int kNoWindow = INT_MAX;
  const std::string layer_types =
      R"("layer_types": ["sliding_attention", "full_attention", "sliding_attention"])";
  const std::tuple<std::string, std::string, std::vector<int>> cases[] = {
      {"llama", R"("sliding_window": 77)", {kNoWindow, kNoWindow, kNoWindow}},
      {"mistral", R"("use_cache": true)", {4096, 4096, 4096}},
      {"mistral", R"("sliding_window": 77)", {77, 77, 77}},
      {"mistral", R"("sliding_window": null)", {kNoWindow, kNoWindow, kNoWindow}},
      {"ministral", layer_types, {4096, kNoWindow, 4096}},
      {"phi3", R"("use_cache": true)", {kNoWindow, kNoWindow, kNoWindow}},
      {"phi3", R"("sliding_window": 77)", {77, 77, 77}},
      {"qwen2",
       R"("sliding_window": 77, "max_window_layers": 0)",
       {kNoWindow, kNoWindow, kNoWindow}},
      {"qwen2", R"("use_sliding_window": true)", {kNoWindow, kNoWindow, kNoWindow}},
      {"qwen2",
       R"("use_sliding_window": true, "max_window_layers": 2)",
       {kNoWindow, kNoWindow, 4096}},
      {"qwen3", R"("use_sliding_window": true, )" + layer_types, {4096, kNoWindow, 4096}},
      {"smollm3",
       R"("sliding_window": 77, "no_rope_layer_interval": 2)",
       {kNoWindow, kNoWindow, kNoWindow}},
      {"smollm3",
       R"("sliding_window": 77, "no_rope_layer_interval": 2, "use_sliding_window": true)",
       {kNoWindow, 77, kNoWindow}}};
  for (const auto& [model_type, fields, expected] : cases) {
    const ModelConfig config = ParseConfigFields(FormatModelTypeFields(model_type) + fields);
    EXPECT_EQ(std::vector(std::from_range, std::views::transform(config.layer_attention,
                                                                 &LayerAttention::window_size)),
              expected)
        << model_type << ": " << fields;
    EXPECT_EQ(config.GetMaxWindowSize(), std::ranges::max(expected));
  }
}

TEST(ConfigTest, ScalingDeterminesTheContextLength) {
  const std::pair<std::string, int> cases[] = {
      {R"("type": "linear", "factor": 4)", 16384},
      {R"("type": "linear", "factor": 0.5)", 4096},
      {R"("type": "linear", "factor": 1e30)", 1 << 24},
      {R"("type": "dynamic", "factor": 2.5)", 10240},
      {R"("type": "yarn", "factor": 4)", 16384},
      {R"("type": "yarn", "factor": 4, "original_max_position_embeddings": 2048)", 8192},
      {R"("type": "yarn", "factor": 4, "original_max_position_embeddings": 1024)", 4096},
      {kLlama3ScalingFields, 4096}};
  for (const auto& [scaling, expected] : cases) {
    EXPECT_EQ(ParseConfigFields(R"("rope_scaling": {)" + scaling + "}").context_length, expected)
        << scaling;
  }
}

TEST(ConfigTest, Phi3AcceptsLegacyAliasesOfLongRope) {
  const auto parse_rope = [](const std::string& type) {
    return ParseConfigFields(FormatModelTypeFields("phi3") + R"("partial_rotary_factor": 0.0625,
        "max_position_embeddings": 131072,
        "rope_scaling": {"short_factor": [1, 2], "long_factor": [4, 8], "type": ")" +
                             type + "\"}")
        .rope;
  };
  const RopeConfig rope = parse_rope("longrope");
  EXPECT_EQ(rope.original_length, 4096);
  EXPECT_EQ(rope.long_frequencies.front(), 0.25F);
  EXPECT_FLOAT_EQ(rope.attention_factor, std::sqrt(17.0F / 12));
  EXPECT_EQ(parse_rope("su"), rope);
  EXPECT_EQ(parse_rope("yarn"), rope);
}

TEST(ConfigTest, AbsentKeysHaveTheDefaultsOfTheArchitecture) {
  const auto parse_minimal_config = [](const std::string& model_type) {
    return ParseConfigFields(FormatModelTypeFields(model_type) + R"("num_attention_heads": 16,
        "max_position_embeddings": null, "rms_norm_eps": null)");
  };
  EXPECT_EQ(parse_minimal_config("llama").context_length, 2048);
  EXPECT_EQ(parse_minimal_config("llama").rms_norm_epsilon, 1e-6F);
  EXPECT_EQ(parse_minimal_config("phi3").rms_norm_epsilon, 1e-5F);
  EXPECT_EQ(parse_minimal_config("mistral").num_kv_heads, 8);
  EXPECT_EQ(parse_minimal_config("qwen2").num_kv_heads, 16);
  EXPECT_EQ(parse_minimal_config("granite").attention_scale, 1);
  EXPECT_TRUE(parse_minimal_config("smollm3").has_tied_embeddings);
}

TEST(ConfigTest, EosTokenOutsideTheVocabularyIsDropped) {
  EXPECT_THAT(ParseConfigFields(R"("eos_token_id": [1000, 2])").eos_token_ids, ElementsAre(2));
}

TEST(ConfigTest, GenerationConfigThatRestrictsTheOutputIsRejected) {
  const TempDirectory directory;
  const std::filesystem::path path = directory.path() / "generation_config.json";
  ASSERT_OK(WriteFile(directory.path() / "config.json", MakeConfigJson("")));
  ASSERT_OK(WriteFile(path, R"({"suppress_tokens": [], "bad_words_ids": null, "top_k": 20})"));
  EXPECT_OK(LoadModelConfig(directory.path()));
  ASSERT_OK(WriteFile(path, R"({"suppress_tokens": [5]})"));
  EXPECT_ERROR(LoadModelConfig(directory.path()), kInvalidArgument, "suppress_tokens");
}

TEST(ConfigTest, ErrorsIdentifyInvalidField) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("architectures": ["Qwen2ForCausalLM"])", "Qwen2ForCausalLM"},
      {R"("model_type": "mistral")", "mistral"},
      {R"("architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe")", "qwen3_moe"},
      {R"("architectures": ["LlamaForSequenceClassification"])", "ForSequenceClassification"},
      {R"("layer_types": ["full_attention", "sliding_attention", "full_attention"])",
       "layer_types[1]"},
      {R"("layer_types": ["full_attention", "full_attention", "linear_attention"])",
       "linear_attention"},
      {FormatModelTypeFields("smollm3") + R"("no_rope_layers": [1, 0])", "no_rope_layers"},
      {FormatModelTypeFields("granite") + R"("logits_scaling": 0)", "logits_scaling"},
      {FormatModelTypeFields("phi3") + R"("partial_rotary_factor": 0.3)", "even number"},
      {R"("is_causal": false)", "is_causal"},
      {R"("attention_chunk_size": 128)", "attention_chunk_size"},
      {R"("compression_config": {})", "compression_config"},
      {R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types has"},
      {R"("architectures": null, "model_type": null)", "neither architectures nor model_type"},
      {R"("quantization_config": {"quant_method": "aqlm"})", "aqlm"},
      {R"("quantization_config": 1)", "quantization_config"},
      {R"("hidden_act": "gelu")", "gelu"},
      {R"("attention_bias": "true")", "attention_bias"},
      {R"("vocab_size": null)", "vocab_size is missing"},
      {R"("vocab_size": "1000")", "vocab_size must be"},
      {R"("vocab_size": 4294968296)", "vocab_size must be"},
      {R"("num_hidden_layers": -1)", "num_hidden_layers must be"},
      {R"("num_hidden_layers": 2.5)", "num_hidden_layers must be"},
      {R"("num_attention_heads": 0)", "num_attention_heads must be"},
      {R"("num_attention_heads": 7)", "head_dim is missing"},
      {R"("num_key_value_heads": 3)", "not a multiple of num_key_value_heads 3"},
      {R"("head_dim": 100)", "head_dim 100"},
      {R"("head_dim": 272)", "head_dim 272"},
      {R"("hidden_size": 516)", "hidden_size must be a multiple of 8"},
      {R"("intermediate_size": 1028)", "intermediate_size must be a multiple of 8"},
      {R"("rms_norm_eps": 1e300)", "rms_norm_eps"},
      {R"("tie_word_embeddings": 1)", "tie_word_embeddings"},
      {R"("eos_token_id": [2, -1])", "eos_token_id[1]"},
      {R"("eos_token_id": "</s>")", "eos_token_id"},
      {R"("rope_theta": 0)", "rope_theta"},
      {R"("rope_theta": 1e-30)", "too small"},
      {R"("rope_parameters": {"full_attention": {"rope_type": "default"}})", "full_attention"},
      {R"("rope_parameters": {"rope_theta": 10000})", "both 500000 and 10000"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("rope_scaling": {"rope_type": "proportional"})", "proportional"},
      {R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "1 factors, but 32"},
      {R"("rope_scaling": {"type": "linear"})", "factor is missing"},
      {R"("rope_scaling": {"factor": 4})", "no rope_type"},
      {R"("rope_scaling": "linear")", "rope_scaling must be an object"},
      {R"("rope_scaling": {)" + kLlama3ScalingFields + R"(, "high_freq_factor": 1})",
       "high_freq_factor"},
      {R"("rope_scaling": {)" + kLlama3ScalingFields + R"(}, "rope_parameters": {})",
       "specify different frequencies"},
  };
  for (const auto& [fields, expected_message] : cases) {
    EXPECT_ERROR(ParseModelConfig(MakeConfigJson(fields)), kInvalidArgument, expected_message)
        << fields;
  }
  EXPECT_ERROR(ParseModelConfig("[]"), kInvalidArgument, "expected an object");
}

TEST(ConfigTest, MergesEosTokensFromGenerationConfig) {
  const TempDirectory directory;
  ASSERT_OK(WriteFile(directory.path() / "config.json", MakeConfigJson(R"("eos_token_id": 7)")));
  EXPECT_THAT(LoadModelConfig(directory.path()).value().eos_token_ids, ElementsAre(7));
  ASSERT_OK(
      WriteFile(directory.path() / "generation_config.json", R"({"eos_token_id": [9, 0, 7]})"));
  EXPECT_THAT(LoadModelConfig(directory.path()).value().eos_token_ids, ElementsAre(0, 7, 9));
}

TEST(ConfigTest, ReadsTheValidSamplingDefaults) {
  const TempDirectory directory;
  ASSERT_OK(WriteFile(directory.path() / "config.json", MakeConfigJson("")));
  ASSERT_OK(WriteFile(directory.path() / "generation_config.json",
                      R"({"temperature": 0.5, "top_k": 20, "top_p": 0, "min_p": "low"})"));
  EXPECT_THAT(LoadModelConfig(directory.path()).value().sampling_defaults,
              testing::FieldsAre(0.5F, 20, std::nullopt, std::nullopt, std::nullopt));
}

TEST(ConfigTest, ErrorsIncludePath) {
  const TempDirectory directory;
  EXPECT_ERROR(LoadModelConfig(directory.path()), kNotFound, "/config.json: No such file");
  ASSERT_OK(WriteFile(directory.path() / "config.json", "{"));
  EXPECT_ERROR(LoadModelConfig(directory.path()), kInvalidArgument, "/config.json: not valid JSON");
  ASSERT_OK(WriteFile(directory.path() / "config.json", MakeConfigJson("")));
  ASSERT_OK(WriteFile(directory.path() / "generation_config.json", R"({"eos_token_id": -1})"));
  EXPECT_ERROR(LoadModelConfig(directory.path()), kInvalidArgument,
               "/generation_config.json: eos_token_id");
}

}  // namespace
}  // namespace caravan
