// The disk tier with each device's real KV pool. tests/system/disk_cache_test.py has the failures.

#include <thread>

#include "tests/integration/model_harness.h"
#include "tests/integration/test_options.h"
#include "tests/support/labels.h"

namespace caravan {
namespace {

class DiskTierTest : public testing::Test {
 protected:
  static constexpr int kNumPromptBlocks = 3;

  DiskTierTest() {
    options_.disk_cache_directory = directory_.path();
    options_.kv_load_timeout_seconds = 1000;
  }

  static const RecordedResponse& RunPrompt(ModelHarness& harness, int seed) {
    const RecordedResponse& response = harness.scheduler.AddRequest(
        {.prompt = MakeRandomTokens(kNumPromptBlocks * kTinyTokensPerBlock + 5, seed, 256),
         .max_tokens = 6,
         .num_logprobs = 2});
    while (!harness.scheduler->is_idle() && !HasFailure()) {
      EXPECT_OK(harness.scheduler.RunIteration());
      std::this_thread::yield();
    }
    return response;
  }

  static void WaitForWrittenBlocks(ModelHarness& harness, int num_blocks) {
    while (harness.scheduler->GetStats().external_tiers.disk.num_written_blocks < num_blocks) {
      std::this_thread::yield();
    }
  }

  void ExpectHitAfterRestart() const {
    const GenerationResult expected_result = [&] {
      ModelHarness harness(options_);
      const RecordedResponse& response = RunPrompt(harness, 1);
      EXPECT_EQ(response.usage.num_cached_tokens, 0);
      WaitForWrittenBlocks(harness, kNumPromptBlocks);
      return response.result;
    }();
    ModelHarness harness(options_);
    const RecordedResponse& evicted_response = RunPrompt(harness, 2);
    const RecordedResponse& response = RunPrompt(harness, 1);
    EXPECT_EQ(response.usage.num_cached_tokens, kNumPromptBlocks * kTinyTokensPerBlock);
    EXPECT_EQ(response.result, expected_result);
    // In a full pool, those blocks must have been offloaded before the load overwrote them.
    EXPECT_EQ(RunPrompt(harness, 2).result, evicted_response.result);
  }

  const TempDirectory directory_;
  EngineOptions options_ = MakeTinyOptions();
};

LABELED_TEST_F(DiskTierTest, LoadIntoAFullPoolGivesTheComputedResult, kEmulatedLabel) {
  options_.num_kv_cache_blocks = kNumPromptBlocks + 1;
  options_.host_cache_bytes = 8 << 20;
  ExpectHitAfterRestart();
}

LABELED_TEST_F(DiskTierTest, Int8BlocksGiveTheComputedResult, kEmulatedTwoShardsLabel) {
  options_.kv_cache_dtype = DType::kInt8;
  ExpectHitAfterRestart();
}

TEST_F(DiskTierTest, SlidingWindowAndDraftModelGiveTheComputedResult) {
  options_.max_attention_window = 20;
  options_.enable_speculation = true;
  options_.draft_model = options_.model;
  ExpectHitAfterRestart();
}

}  // namespace
}  // namespace caravan
