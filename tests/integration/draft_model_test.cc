#include "base/files.h"
#include "base/json.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/random_model.h"
#include "tests/integration/model_harness.h"
#include "tests/integration/test_options.h"
#include "tests/support/labels.h"

namespace caravan {
namespace {

class DraftModelTest : public testing::Test {
 protected:
  DraftModelTest() {
    options_.enable_speculation = true;
    options_.draft_model = options_.model;
    options_.draft_weight_dtype = DType::kBf16;
  }

  // Writes a model with the tiny model's config, except for `overrides`.
  static std::string WriteModel(const TempDirectory& directory, const nlohmann::json& overrides) {
    nlohmann::json config = nlohmann::json::parse(GetShapeConfigJson("tiny").value());
    config.update(overrides);
    EXPECT_OK(WriteRandomModel({.config_json = config.dump(), .seed = 1}, directory.path()));
    return directory.path();
  }

  // Runs `requests` one after another, and returns the totals.
  SchedulerTotals ExpectSameResults(std::vector<RequestParams> requests) const {
    EngineOptions reference_options = options_;
    reference_options.enable_speculation = false;
    reference_options.draft_model.clear();
    reference_options.draft_weight_dtype.reset();
    ModelHarness reference(reference_options);
    ModelHarness harness(options_);
    for (RequestParams& request : requests) {
      request.num_logprobs = 2;
      EXPECT_EQ(harness.scheduler.RunRequest(request).result,
                reference.scheduler.RunRequest(request).result);
    }
    return harness.scheduler->GetStats().totals;
  }

  EngineOptions options_ = MakeTinyOptions();
};

// A stale key or value, another uniform sample or a missing penalty would cause rejections.
LABELED_TEST_F(DraftModelTest, TheTargetAsItsOwnDraftModelIsAlwaysAccepted, kEmulatedLabel) {
  options_.num_kv_cache_blocks = 6;
  options_.host_cache_bytes = 8 << 20;
  std::vector<RequestParams> requests;
  // The last prompt is a hit in the host tier, which ends in a partial block.
  for (const auto& [num_tokens, seed] : {std::pair{45, 1}, {50, 2}, {40, 1}}) {
    requests.push_back({.prompt = MakeRandomTokens(num_tokens, seed, 256),
                        .max_tokens = 30,
                        .sampling = {.temperature = 1,
                                     .seed = requests.size(),
                                     .repetition_penalty = 1.5F,
                                     .frequency_penalty = 2}});
  }
  const SchedulerTotals totals = ExpectSameResults(requests);
  EXPECT_GT(totals.num_model_draft_tokens, 30);
  EXPECT_EQ(totals.num_model_accepted_tokens, totals.num_model_draft_tokens);
}

TEST_F(DraftModelTest, AQuantizedDraftModelIsMostlyAcceptedBeyondASlidingWindow) {
  options_.draft_weight_dtype = DType::kInt8;
  options_.max_attention_window = 48;
  const SchedulerTotals totals = ExpectSameResults(
      {{.prompt = MakeRandomTokens(100, 1, 256),
        .max_tokens = 150,
        .sampling = {.temperature = 1, .logit_bias = {{1, 100}, {2, 100}, {3, 100}}}}});
  EXPECT_GT(totals.num_model_accepted_tokens, 20);
}

// One head cannot be divided among shards, so each shard then has a replica.
LABELED_TEST_F(DraftModelTest, AnotherShapeAndVocabularySizeKeepTheResults,
               kEmulatedTwoShardsLabel) {
  const int vocab_size = LoadModelConfig(options_.model).value().vocab_size;
  for (const int draft_vocab_size : {vocab_size - 70, vocab_size + 70}) {
    const TempDirectory directory;
    options_.draft_model = WriteModel(directory, {{"vocab_size", draft_vocab_size},
                                                  {"num_hidden_layers", 1},
                                                  {"num_attention_heads", 1},
                                                  {"num_key_value_heads", 1},
                                                  {"head_dim", 32},
                                                  {"max_position_embeddings", 32}});
    std::filesystem::copy_file(GetTinyModelDirectory() / kTokenizerFile,
                               directory.path() / kTokenizerFile,
                               std::filesystem::copy_options::overwrite_existing);
    const SchedulerTotals totals = ExpectSameResults(
        {{.prompt = {vocab_size - 1, 5, 6},
          .max_tokens = 40,
          .bad_words = {"ab"},
          .sampling = {.temperature = 1,
                       .repetition_penalty = 1.1F,
                       .logit_bias = {{1, 100}, {2, 100}, {3, 100}, {vocab_size - 2, 98}}}}});
    EXPECT_GT(totals.num_model_draft_tokens, 0);
  }
}

TEST_F(DraftModelTest, StartUpNamesAnIncompatibleTokenizerOrOption) {
  const auto get_error = [&] { return std::string(LoadModel(options_).status().message()); };
  const TempDirectory directory;
  options_.draft_model = WriteModel(directory, nlohmann::json::object());
  std::filesystem::copy_file(GetTestDataPath("tokenizers/llama2") / kTokenizerFile,
                             directory.path() / kTokenizerFile,
                             std::filesystem::copy_options::overwrite_existing);
  EXPECT_THAT(get_error(), testing::StartsWith("`draft_model`: its tokenizer differs"));

  options_.draft_revision = "main";
  EXPECT_THAT(get_error(), testing::HasSubstr("`draft_revision` applies only to a repository id"));
  options_.enable_speculation = false;
  EXPECT_THAT(get_error(), testing::HasSubstr("`enable_speculation` is off"));
  options_.draft_model.clear();
  EXPECT_THAT(get_error(), testing::HasSubstr("need `draft_model`"));
}

}  // namespace
}  // namespace caravan
