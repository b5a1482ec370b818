// Every architecture and option, from the model directory through the scheduler.

#include "base/files.h"
#include "server/engine/loaded_model.h"
#include "tests/integration/test_options.h"
#include "tests/model/reference_fixture.h"
#include "tests/scheduler/scheduler_harness.h"
#include "tests/support/labels.h"

namespace caravan {
namespace {

class ArchitecturesTest : public testing::Test {
 protected:
  void CreateModel(const std::string& fixture_name) {
    options_.model = directory_.path() / fixture_name;
    WriteFixtureModel(ReadFixture(fixture_name), options_.model);
  }

  // Submits the requests together if `is_batched`, and otherwise one at a time.
  static std::vector<GenerationResult> RunRequests(const EngineOptions& options,
                                                   const std::vector<RequestParams>& requests,
                                                   bool is_batched) {
    const LoadedModel model = LoadModel(options).value();
    SchedulerHarness scheduler(model.scheduler_options, *model.runner, model.tokenizer.get(),
                               *model.vocabulary);
    scheduler.SeedOutputLengthEstimate();
    std::vector<const RecordedResponse*> responses;
    responses.reserve(requests.size());
    for (const RequestParams& request : requests) {
      responses.push_back(&scheduler.AddRequest(request));
      if (!is_batched) scheduler.RunUntilIdle();
    }
    scheduler.RunUntilIdle();
    return {std::from_range, std::views::transform(responses, &RecordedResponse::result)};
  }

  const TempDirectory directory_;
  EngineOptions options_ = MakeTinyOptions();
};

// Some fixtures have fewer heads than two shards need.
LABEL_SUITE(ArchitecturesTest, kSingleShardLabel);

// The prompts share a prefix. They end before, cross while decoding, or exceed position 96, the
// original length of the length-dependent RoPE in the fixtures.
TEST_F(ArchitecturesTest, EveryVariantIsBatchInvariant) {
  std::vector<RequestParams> requests;
  for (const int prompt_length : {70, 90, 96, 130, 130, 280}) {
    requests.push_back(
        {.prompt = MakeRandomTokens(prompt_length, 1, 4),
         .max_tokens = 20,
         .num_sequences = prompt_length == 90 ? 2 : 1,
         .num_logprobs = 0,
         .sampling = {.temperature = 1, .seed = 3, .logit_bias = {{1, 20}, {2, 20}}}});
  }
  for (const std::string& name : ListRandomModelFixtures()) {
    SCOPED_TRACE(name);
    CreateModel(name);
    EngineOptions solo_options = options_;
    solo_options.num_threads = 1;
    solo_options.disable_block_reuse = true;
    const std::vector<GenerationResult> expected = RunRequests(solo_options, requests, false);

    EngineOptions batched_options = options_;
    batched_options.enable_speculation = true;
    batched_options.max_num_tokens = 37;
    batched_options.num_kv_cache_blocks = 24;
    EXPECT_EQ(RunRequests(batched_options, requests, true), expected);
    EXPECT_EQ(RunRequests(batched_options, requests, false), expected);
  }
}

// transformers computes a token of a LongRoPE model from that token's entire prefix.
TEST_F(ArchitecturesTest, LongRopeDecodeEqualsPrefillOnBothSidesOfTheOriginalLength) {
  CreateModel("phi4_longrope");
  const RequestParams request = {
      .prompt = MakeRandomTokens(93, 1, 256), .max_tokens = 7, .num_logprobs = 0};
  const auto decode_output = RunRequests(options_, {request}, false).front().outputs.front();
  std::vector<RequestParams> prefill_requests;
  for (int i = 0; i < request.max_tokens; ++i) {
    RequestParams& prefill = prefill_requests.emplace_back(request);
    prefill.prompt.append_range(std::views::take(decode_output.tokens, i));
    prefill.max_tokens = 1;
  }
  options_.disable_block_reuse = true;
  for (int i = 0; const GenerationResult& result : RunRequests(options_, prefill_requests, false)) {
    EXPECT_EQ(result.outputs.front().logprobs.front(), decode_output.logprobs[i++]);
  }
}

TEST_F(ArchitecturesTest, RopeScalingExtendsTheContext) {
  CreateModel("linear_rope_v4");
  EXPECT_EQ(LoadModel(options_).value().max_seq_len, 2048);
  options_.max_seq_len = 2048;
  EXPECT_OK(LoadModel(options_));
  options_.max_seq_len = 2049;
  EXPECT_ERROR(LoadModel(options_), kInvalidArgument, "the model's context is 2048 tokens");
}

TEST_F(ArchitecturesTest, CacheKeepsEveryBlockIfALayerHasNoWindow) {
  CreateModel("qwen2_partial_window");
  EXPECT_EQ(LoadModel(options_).value().scheduler_options.cache.sliding_window, std::nullopt);
}

TEST_F(ArchitecturesTest, TensorsThatTheConfigOmitsAreListed) {
  CreateModel("biases");
  const std::filesystem::path config_path = std::filesystem::path(options_.model) / "config.json";
  const Json config = ReadJsonFile(config_path).value();
  for (const auto& [patch, tensor_name] :
       {std::pair{R"({"num_hidden_layers": 1})", "model.layers.1."},
        {R"({"attention_bias": false})", "self_attn.k_proj.bias"},
        {R"({"mlp_bias": false})", "mlp.down_proj.bias"}}) {
    Json patched_config = config;
    patched_config.update(Json::parse(patch));
    ASSERT_OK(WriteFile(config_path, patched_config.dump()));
    EXPECT_ERROR(LoadModel(options_), kInvalidArgument, tensor_name);
  }
}

TEST_F(ArchitecturesTest, TokenizerEosTokenIsAStopToken) {
  CreateModel("biases");
  const std::filesystem::path config_path = std::filesystem::path(options_.model) / "config.json";
  Json config = ReadJsonFile(config_path).value();
  config["eos_token_id"] = 0;
  ASSERT_OK(WriteFile(config_path, config.dump()));
  EXPECT_THAT(LoadModel(options_).value().config.eos_token_ids, testing::ElementsAre(0, 502));
}

}  // namespace
}  // namespace caravan
