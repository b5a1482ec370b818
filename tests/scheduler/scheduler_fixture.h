#pragma once

// Shared setup for tests that run a scheduler on a FakeRunner.

#include <memory>
#include <vector>

#include "tests/scheduler/fake_runner.h"
#include "tests/scheduler/fake_tier.h"
#include "tests/scheduler/scheduler_harness.h"

namespace caravan {

inline RequestParams MakeParams(int num_prompt_tokens, int max_tokens, uint64_t seed) {
  return {.prompt = MakeRandomTokens(num_prompt_tokens, seed, FakeRunner::kVocabSize),
          .max_tokens = max_tokens};
}

inline SchedulerOptions MakeOptions(int num_blocks,
                                    SchedulerPolicy policy = SchedulerPolicy::kMaxUtilization) {
  return {.policy = policy,
          .max_batch_size = 16,
          .max_num_tokens = 256,
          .cache = {.num_device_blocks = num_blocks, .tokens_per_block = 16}};
}

// Decodes each token of FakeRunner to a distinct ASCII character.
inline const Tokenizer& GetTestTokenizer() {
  static const std::unique_ptr<Tokenizer> tokenizer =
      Tokenizer::Load(GetTestDataPath("tokenizers/llama3")).value();
  return *tokenizer;
}

struct SchedulerFixture {
  explicit SchedulerFixture(const SchedulerOptions& options, int max_steps_in_flight = 1,
                            const Tokenizer* tokenizer = nullptr)
      : runner(options, max_steps_in_flight),
        scheduler(ConnectFakeTiers(options, runner), runner, tokenizer) {}

  // Returns the number of tokens of each sequence in the last submitted step.
  std::vector<int> RunIteration() {
    EXPECT_OK(scheduler.RunIteration());
    std::vector<int> chunk_sizes;
    for (const BatchSequence& sequence : runner.last_batch().sequences) {
      chunk_sizes.push_back(sequence.num_tokens);
    }
    return chunk_sizes;
  }

  IterationStats GetStats() { return scheduler->GetStats(); }

  FakeRunner runner;
  SchedulerHarness scheduler;
};

}  // namespace caravan
