// Complete model steps: CUDA graphs, overlap, and batch invariance with --deterministic.

#include <cmath>

#include "kernels/cpu/cpu_device.h"
#include "tests/kernels/cuda/first_gpu.h"
#include "tests/kernels/cuda/tiny_model_harness.h"
#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

using testing::ElementsAre;

LABELED_TEST(CudaStepTest, GeneratedLogprobsMatchTheCpu, kSmokeLabel) {
  TinyModelHarness gpu_model(OpenFirstGpu());
  TinyModelHarness cpu_model(CreateCpuDevice(1));
  const std::vector<RequestParams> requests = TinyModelHarness::MakeRequests();
  const std::vector<GenerationResult> results = gpu_model.RunBatched(requests);

  const double deviation = EstimateLogprobDeviation(cpu_model.config.num_layers);
  double squared_error = 0;
  int num_compared_tokens = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    for (const GenerationResult::Output& output : results[i].outputs) {
      ASSERT_EQ(output.tokens.size(), requests[i].max_tokens);
      RequestParams scoring_request = {
          .prompt = requests[i].prompt, .max_tokens = 1, .num_prompt_logprobs = 0};
      scoring_request.prompt.append_range(output.tokens);
      const std::span<const float> expected =
          std::span(cpu_model.scheduler.RunRequest(scoring_request).result.prompt_logprobs)
              .last(output.tokens.size());
      for (size_t j = 0; j < expected.size(); ++j, ++num_compared_tokens) {
        ASSERT_NEAR(output.logprobs[j], expected[j], 4 * deviation)
            << "request " << i << ", token " << j;
        squared_error += std::pow(output.logprobs[j] - expected[j], 2);
      }
    }
  }
  const double rms_error = std::sqrt(squared_error / num_compared_tokens);
  std::cout << "RMS difference " << rms_error << ", bound " << deviation << "\n";
  EXPECT_LT(rms_error, deviation);
}

TEST(CudaStepTest, SpeculationIsBitwiseIdenticalWithDefaultAndWithTunedGemms) {
  // With only two likely tokens, many draft tokens are accepted and many rejected.
  const RequestParams request = {
      .prompt = MakeRandomTokens(20, 1, 3),
      .max_tokens = 40,
      .num_logprobs = 0,
      .sampling = {.temperature = 2, .logit_bias = {{1, 100}, {2, 100}}}};
  const ScopedEnv fast_cublas("CARAVAN_EMULATED_GEMM_US", "2");
  SchedulerOptions options = kTinySchedulerOptions;
  options.cache.enable_block_reuse = false;
  for (const bool is_tuned : {false, true}) {
    TinyModelHarness model(OpenFirstGpu(), options);
    if (is_tuned) {
      ASSERT_OK(model.decoder->WarmUp());
    }
    SchedulerOptions speculative_options = options;
    speculative_options.max_speculative_batch_tokens =
        model.device->properties().max_invariant_tokens;
    const GenerationResult expected = model.scheduler.RunRequest(request).result;
    SchedulerHarness speculative_scheduler(speculative_options, *model.decoder);
    EXPECT_EQ(speculative_scheduler.RunRequest(request).result, expected);
    const SchedulerTotals totals = speculative_scheduler->GetStats().totals;
    EXPECT_GT(totals.num_accepted_tokens, 0);
    EXPECT_GT(totals.num_draft_tokens, totals.num_accepted_tokens);
  }
}

TEST(CudaStepTest, DeterministicModeIsBatchInvariant) {
  TinyModelHarness unbatched_model(OpenFirstGpu({.deterministic = true}));
  TinyModelHarness batched_model(OpenFirstGpu({.deterministic = true}));
  const std::vector<RequestParams> requests = TinyModelHarness::MakeRequests();
  std::vector<GenerationResult> expected;
  expected.reserve(requests.size());
  for (const RequestParams& request : requests) {
    expected.push_back(unbatched_model.scheduler.RunRequest(request).result);
  }
  EXPECT_EQ(batched_model.RunBatched(requests), expected);
}

// A token's logits are its row of a table, in which token id + 1 has the highest logit.
class SuccessorModel {
 public:
  static constexpr int kVocabSize = 4000;

  SuccessorModel() : device_(GetDeviceVariants().front(), MakeShape()) {
    HostMatrix table = {64, kVocabSize, std::vector<float>(64 * kVocabSize)};
    for (int token = 0; token < 64; ++token) table.at(token, token + 1) = 1;
    table.at(63, 0) = NAN;
    logits_table_ = device_.LoadMatrix(table);
    logits_ = device_.AllocateFp32Tensor(kVocabSize);
  }

  // Returns a batch with one sequence for each of `tokens`.
  static Batch MakeDecodeBatch(const std::vector<TokenId>& tokens) {
    Batch batch = MakeSequentialBatch(std::ssize(tokens), 16);
    batch.tokens = tokens;
    batch.sequences.clear();
    for (int i = 0; i < tokens.size(); ++i) {
      batch.sequences.push_back({.first_token_index = i, .num_tokens = 1});
      batch.samples.push_back({.token_index = i});
    }
    return batch;
  }

  absl::Status SubmitForward(const Batch& batch) {
    return device_.executor().SubmitForward(batch, device_.kv_pool(), [&](StepContext& step) {
      ++num_forward_calls;
      device_->EmbedTokens(step, logits_table_, 0, /*scale=*/1, logits_.Slice(step.num_tokens));
    });
  }

  absl::Status SubmitSampling(const Batch& batch) {
    return device_.executor().SubmitSampling(batch, [&](StepContext& step) {
      device_->SampleTokens(step, logits_.Slice(step.num_samples), 0);
    });
  }

  absl::Status SubmitStep(const Batch& batch) {
    RETURN_IF_ERROR(SubmitForward(batch));
    return SubmitSampling(batch);
  }

  std::vector<TokenId> WaitForTokens() {
    const std::span<const SampleResult> results = device_.executor().WaitForResults().value();
    std::vector<TokenId> tokens;
    for (const SampleResult& result : results) tokens.push_back(result.chosen.token);
    return tokens;
  }

  int num_forward_calls = 0;

 private:
  static ModelShape MakeShape() {
    ModelShape shape = MakeTestShape();
    shape.vocab_size = kVocabSize;
    return shape;
  }

  DeviceHarness device_;
  Matrix logits_table_{};
  Fp32Tensor logits_{};
};

TEST(CudaStepTest, StepsOfOnePaddedSizeReplayOneGraph) {
  SuccessorModel model;
  for (int step = 0; step < 8; ++step) {
    const int num_tokens = 8 - step % 4;
    ASSERT_OK(model.SubmitStep(SuccessorModel::MakeDecodeBatch(std::vector(num_tokens, step))));
    EXPECT_EQ(model.WaitForTokens(), std::vector(num_tokens, step + 1));
  }
  EXPECT_EQ(model.num_forward_calls, 2);
}

LABELED_TEST(CudaStepTest, TokensInFlightComeFromThePreviousStep, kComputeSanitizerLabel) {
  SuccessorModel model;
  ASSERT_OK(model.SubmitStep(SuccessorModel::MakeDecodeBatch({10, 63, 20})));
  ASSERT_OK(model.SubmitStep(SuccessorModel::MakeDecodeBatch({~2, 40, ~0, ~1})));
  EXPECT_ERROR(model.SubmitStep(SuccessorModel::MakeDecodeBatch({1})), kInternal, "too many steps");
  EXPECT_THAT(model.WaitForTokens(), ElementsAre(11, kNoToken, 21));
  ASSERT_OK(model.SubmitStep(SuccessorModel::MakeDecodeBatch({~1, ~1, ~0})));
  EXPECT_THAT(model.WaitForTokens(), ElementsAre(22, 41, 12, testing::_));
  EXPECT_THAT(model.WaitForTokens(), ElementsAre(42, 42, 23));
}

TEST(CudaStepTest, AdjustmentsMayDependOnThePreviousStepsTokens) {
  SuccessorModel model;
  ASSERT_OK(model.SubmitStep(SuccessorModel::MakeDecodeBatch({10, 20})));
  Batch batch = SuccessorModel::MakeDecodeBatch({~0, ~1});
  ASSERT_OK(model.SubmitForward(batch));
  batch.adjustments = {{.token = model.WaitForTokens()[1], .bias = 2}};
  batch.samples[1].adjustments.sequence_range = {0, 1};
  ASSERT_OK(model.SubmitSampling(batch));
  EXPECT_THAT(model.WaitForTokens(), ElementsAre(12, 21));
}

LABELED_TEST(CudaStepTest, AdjustmentCountMayGrowWhileAStepIsInFlight, kComputeSanitizerLabel) {
  SuccessorModel model;
  for (int step = 0; step <= 6; ++step) {
    // Each sample bans the token ids below num_adjustments, so num_adjustments is the argmax.
    Batch batch = SuccessorModel::MakeDecodeBatch({0, 0, 0});
    for (SamplingRequest& sample : batch.samples) {
      AdjustmentRange& range = sample.adjustments.sequence_range;
      range.offset = std::ssize(batch.adjustments);
      range.num_adjustments = (60 << step) + sample.token_index;
      for (int token = 0; token < range.num_adjustments; ++token) {
        batch.adjustments.push_back({token, 1, -INFINITY});
      }
    }
    ASSERT_OK(model.SubmitStep(batch));
    const int previous_argmax = 30 << step;
    if (step > 0) {
      EXPECT_THAT(model.WaitForTokens(),
                  ElementsAre(previous_argmax, previous_argmax + 1, previous_argmax + 2));
    }
  }
}

}  // namespace
}  // namespace caravan
