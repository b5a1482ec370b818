#include "base/files.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/synthetic_tokenizer.h"
#include "tests/integration/model_harness.h"
#include "tests/integration/test_options.h"
#include "tests/support/labels.h"

namespace caravan {
namespace {

// Request 0 crosses the online softmax's boundary at position 256, and shares a prefix with
// request 1.
std::vector<RequestParams> MakeMixedRequests() {
  std::vector<RequestParams> requests = {
      {.prompt = MakeRandomTokens(250, 1, 256), .max_tokens = 40},
      {.prompt = MakeRandomTokens(131, 1, 256),
       .max_tokens = 30,
       .num_sequences = 3,
       .sampling = {.temperature = 0.9F, .top_p = 0.95F, .seed = 4}},
      {.prompt = MakeRandomTokens(45, 2, 256),
       .max_tokens = 60,
       .num_prompt_logprobs = 0,
       .sampling = {.repetition_penalty = 1.3F}},
      {.prompt = MakeRandomTokens(1, 3, 256), .max_tokens = 130}};
  requests[1].priority = 0.9F;
  requests[0].retention = {{.start = 0, .end = 100, .priority = 80}};
  for (RequestParams& request : requests) request.num_logprobs = 0;
  return requests;
}

// The parameter selects the default model instead of the tiny model.
class BatchInvarianceTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      if (GetTestShardCount() == 2) GTEST_SKIP() << "2 shards do not divide the model's 9 heads";
      DEFAULT_MODEL_OR_SKIP(directory);
      options_.model = directory;
    }
    ComputeSoloResults();
  }

  // Runs each request alone, on one thread per shard, without block reuse or speculation.
  void ComputeSoloResults() {
    solo_results_.clear();
    EngineOptions solo_options = options_;
    solo_options.num_threads = GetTestShardCount();
    solo_options.enable_speculation = false;
    options_.enable_speculation = true;
    solo_options.disable_block_reuse = true;
    ModelHarness harness(solo_options);
    for (const RequestParams& request : requests_) {
      solo_results_.push_back(harness.scheduler.RunRequest(request).result);
    }
    options_.num_threads = 2 * GetTestShardCount();
  }

  // Submits `num_copies` of every request together. Returns the total cached token count.
  int ExpectSoloResults(ModelHarness& harness, int num_copies = 1) {
    std::vector<const RecordedResponse*> responses;
    for (int i = 0; i < num_copies; ++i) {
      for (const RequestParams& request : requests_) {
        responses.push_back(&harness.scheduler.AddRequest(request));
      }
    }
    harness.scheduler.RunUntilIdle();
    int num_cached_tokens = 0;
    for (size_t i = 0; i < responses.size(); ++i) {
      EXPECT_EQ(responses[i]->result, solo_results_[i % solo_results_.size()]) << "request " << i;
      num_cached_tokens += responses[i]->usage.num_cached_tokens;
    }
    return num_cached_tokens;
  }

  EngineOptions options_ = MakeTinyOptions();
  std::vector<RequestParams> requests_ = MakeMixedRequests();
  std::vector<GenerationResult> solo_results_;
};

TEST_P(BatchInvarianceTest, MixedBatchesWithCacheHitsAndMisses) {
  ModelHarness harness(options_);
  const int num_cold_cached_tokens = ExpectSoloResults(harness);
  EXPECT_GT(ExpectSoloResults(harness), num_cold_cached_tokens);
  ExpectSoloResults(harness, 8);
}

TEST_P(BatchInvarianceTest, AnyChunkSizeAndBlockSize) {
  for (const auto& [max_num_tokens, tokens_per_block] : {std::pair{5, 32}, {19, 48}, {100, 16}}) {
    options_.max_num_tokens = max_num_tokens;
    options_.tokens_per_block = tokens_per_block;
    ModelHarness harness(options_);
    ExpectSoloResults(harness);
  }
}

TEST_P(BatchInvarianceTest, PausedAndResumed) {
  // The last two requests start in 6 blocks and grow to 16.
  options_.num_kv_cache_blocks = 10;
  requests_.erase(requests_.begin(), requests_.begin() + 2);
  solo_results_.erase(solo_results_.begin(), solo_results_.begin() + 2);
  for (const bool disable_block_reuse : {false, true}) {
    options_.disable_block_reuse = disable_block_reuse;
    ModelHarness harness(options_);
    harness.scheduler.SeedOutputLengthEstimate();
    ExpectSoloResults(harness, 2);
    EXPECT_GT(harness.scheduler->GetStats().totals.num_pauses, 0);
  }
}

TEST_P(BatchInvarianceTest, SpeculationWithGreedyAndRandomSampling) {
  // With only three likely tokens, many draft tokens are accepted and many are rejected.
  requests_.assign(2, {.prompt = MakeRandomTokens(40, 1, 3),
                       .max_tokens = 90,
                       .num_logprobs = 0,
                       .sampling = {.logit_bias = {{100, 100}, {101, 100}, {102, 100}}}});
  requests_[1].sampling.temperature = 2;
  ComputeSoloResults();
  ModelHarness harness(options_);
  for (int i = 0; i < 2; ++i) {
    const SchedulerTotals previous_totals = harness.scheduler->GetStats().totals;
    EXPECT_EQ(harness.scheduler.RunRequest(requests_[i]).result, solo_results_[i]);
    EXPECT_GT(harness.scheduler->GetStats().totals.num_accepted_tokens,
              previous_totals.num_accepted_tokens);
  }
  const SchedulerTotals totals = harness.scheduler->GetStats().totals;
  EXPECT_GT(totals.num_draft_tokens, totals.num_accepted_tokens);
  EXPECT_EQ(totals.num_steps, totals.num_generated_tokens - totals.num_accepted_tokens);
}

LABELED_TEST_P(BatchInvarianceTest, OffloadingToTheHostTier, kEmulatedLabel,
               kEmulatedTwoShardsLabel) {
  options_.num_kv_cache_blocks = 19;
  options_.host_cache_bytes = 64 << 20;
  ModelHarness harness(options_);
  RequestParams salted_request = requests_[0];
  salted_request.cache_salt = "other";
  for (const RequestParams* request : {&requests_[0], &salted_request, &requests_[0]}) {
    EXPECT_EQ(harness.scheduler.RunRequest(*request).result, solo_results_[0]);
  }
  EXPECT_EQ(harness.scheduler->GetStats().cache.num_onboarded_blocks, 15);
  harness.scheduler.SeedOutputLengthEstimate();
  ExpectSoloResults(harness);
}

LABELED_TEST_P(BatchInvarianceTest, SlidingWindowWithInt8WeightsAndKvCache,
               kEmulatedTwoShardsLabel) {
  const std::vector<GenerationResult> bf16_results = solo_results_;
  options_.max_attention_window = 50;
  options_.kv_cache_dtype = DType::kInt8;
  options_.weight_dtype = DType::kInt8;
  ComputeSoloResults();
  EXPECT_NE(solo_results_, bf16_results);

  // Fewer blocks than the longest prompt needs.
  options_.num_kv_cache_blocks = 14;
  options_.max_num_tokens = 40;
  options_.host_cache_bytes = 8 << 20;
  ModelHarness harness(options_);
  EXPECT_GE(harness.model.GetEffectiveMaxSeqLen(), 2048);
  EXPECT_GT(ExpectSoloResults(harness, 2), 0);
}

class QuantizedBatchInvarianceTest : public BatchInvarianceTest {
 protected:
  void SetUp() override {
    requests_.erase(requests_.begin());
    for (RequestParams& request : requests_) request.max_tokens = 12;
  }

  void ExpectBatchInvariance(DType expected_dtype) {
    ComputeSoloResults();
    EngineOptions options = options_;
    options.max_num_tokens = 50;
    ModelHarness harness(options);
    EXPECT_EQ(harness.model.weight_plan.dtype, expected_dtype);
    EXPECT_GT(ExpectSoloResults(harness, 2), 0);
  }
};

TEST_F(QuantizedBatchInvarianceTest, Int4AndFp8AtLoadTime) {
  for (const DType dtype : {DType::kInt4, DType::kFp8}) {
    options_.weight_dtype = dtype;
    ExpectBatchInvariance(dtype);
  }
}

LABELED_TEST_F(QuantizedBatchInvarianceTest, GptqCheckpointWithActOrder, kEmulatedTwoShardsLabel) {
  const TempDirectory directory;
  std::filesystem::copy(GetQuantizedFixtureDirectory("gptq_act_order"), directory.path());
  const int vocab_size = LoadModelConfig(directory.path()).value().vocab_size;
  ASSERT_OK(WriteFile(directory.path() / kTokenizerFile, BuildSyntheticTokenizerJson(vocab_size)));
  options_.model = directory.path();
  ExpectBatchInvariance(DType::kInt4);
}

INSTANTIATE_TEST_SUITE_P(Models, BatchInvarianceTest, testing::Bool(), [](const auto& info) {
  return info.param ? "DefaultModel" : "TinyModel";
});
LABEL_PARAMETER(BatchInvarianceTest, "DefaultModel", kDefaultModelLabel);

}  // namespace
}  // namespace caravan
