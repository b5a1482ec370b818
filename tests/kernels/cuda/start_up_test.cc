// The self-test, the warm-up and the autotuner, observed and corrupted through the emulation.

#include <cuda_runtime.h>

#include "absl/time/time.h"
#include "base/numbers.h"
#include "kernels/cuda/gemm/autotuner.h"
#include "kernels/cuda/step_context.h"
#include "tests/kernels/cuda/fp8_mlp_harness.h"
#include "tests/kernels/cuda/self_test_runner.h"
#include "tests/kernels/cuda/test_stream.h"
#include "tests/kernels/cuda/tiny_model_harness.h"
#include "tests/support/cuda_emulation/statistics.h"

namespace caravan {
namespace {

using emulation::GetStatistics;
using testing::ElementsAre;
using testing::Key;

class StartUpTest : public testing::Test {
 protected:
  StartUpTest() { cudaDeviceReset(); }

  // Stops after the first step with a mismatch.
  static absl::Status RunCorruptedSelfTest(const std::string& component,
                                           const SelfTestConfig& config,
                                           std::span<const OperationOutput> expected_trace) {
    cudaDeviceReset();
    const ScopedEnv corruption("CARAVAN_EMULATED_CORRUPT", component);
    const auto check_trace = [&](const SelfTestTrace& trace) {
      return CompareSelfTestTraces(trace, expected_trace.first(trace.size())).status();
    };
    return RunSelfTestSteps(config, *OpenFirstGpu(), {}, check_trace).status();
  }
};

TEST_F(StartUpTest, SelfTestNamesTheCorruptedOperationAndBothValues) {
  const SelfTestTrace expected_trace = ComputeSelfTestReference(kSmallSelfTestConfig).value();
  for (const auto& [component, message] :
       {std::pair{"gemm", "QKV GEMM in the step \"prefill\""},
        {"mma", "attention over the KV cache in the step \"prefill\""},
        {"graph", "in the step \"graph capture and replay\""},
        {"copy", "attention over the KV cache in the step \"block copies\""}}) {
    const absl::Status status =
        RunCorruptedSelfTest(component, kSmallSelfTestConfig, expected_trace);
    EXPECT_ERROR(status, kInternal, message);
    EXPECT_THAT(std::string(status.message()),
                testing::ContainsRegex("returned [^ ]+ on the GPU but [^ ]+ on the CPU"));
  }
}

TEST_F(StartUpTest, SelfTestFailsForEachCorruptedKernel) {
  constexpr SelfTestConfig kConfig = {64, 1, DType::kFp8, DType::kBf16};
  const ScopedComputeCapability compute_capability(89);
  const SelfTestTrace expected_trace = ComputeSelfTestReference(kConfig).value();
  ASSERT_OK(RunCorruptedSelfTest(/*component=*/"", kConfig, expected_trace));
  const int num_kernels = std::ssize(GetStatistics().kernels);
  ASSERT_GE(num_kernels, 23);
  for (int i = 0; i < num_kernels; ++i) {
    EXPECT_ERROR(RunCorruptedSelfTest(absl::StrCat("kernel", i), kConfig, expected_trace),
                 kInternal, "on the GPU but")
        << "kernel " << i;
  }
}

TEST_F(StartUpTest, SelfTestRunsEveryKernelThatServingUses) {
  ASSERT_OK(RunSelfTestOnFirstGpu(kSmallSelfTestConfig));
  const std::vector<const void*> tested_kernels = GetStatistics().kernels;
  std::vector<RequestParams> requests = TinyModelHarness::MakeRequests();
  requests[2].sampling = {.temperature = 1, .top_k = 5, .top_p = 0.9F, .repetition_penalty = 2};
  TinyModelHarness(OpenFirstGpu()).RunBatched(requests);
  EXPECT_EQ(GetStatistics().kernels, tested_kernels);
}

TEST_F(StartUpTest, ComputeCapabilitySelectsTheFp8Gemms) {
  for (const auto& [capability, num_fp8_gemms, num_vector_scaled_gemms] :
       {std::tuple{80, 0, 0}, {86, 0, 0}, {89, 2, 0}, {90, 2, 1}, {120, 2, 0}}) {
    const ScopedComputeCapability compute_capability(capability);
    GetStatistics() = {};
    Fp8MlpHarness(48).RunMlp(257);
    EXPECT_EQ(GetStatistics().num_fp8_gemms, num_fp8_gemms) << capability;
    EXPECT_EQ(GetStatistics().num_vector_scaled_gemms, num_vector_scaled_gemms) << capability;
  }
}

TEST_F(StartUpTest, Fp8GemmsAfterNormAndSwiGluLaunchNoQuantizationKernel) {
  const ScopedComputeCapability compute_capability(89);
  Fp8MlpHarness mlp(48);
  mlp.RunMlp(20);
  const size_t num_fused_kernels = GetStatistics().kernels.size();
  mlp.RunMlp(20, /*num_gemms=*/2);
  EXPECT_EQ(GetStatistics().kernels.size(), num_fused_kernels + 1);
}

TEST_F(StartUpTest, AutotunerTraceRecordsWhichFp8InputsAreAlreadyQuantized) {
  const ScopedComputeCapability compute_capability(89);
  Fp8MlpHarness mlp(48);
  std::vector<cuda::GemmArgs> trace;
  mlp.device.RunStep(MakeSequentialBatch(20, 16), [&](StepContext& step) {
    cuda::ToCudaContext(step).gemm_trace = &trace;
    mlp.RunGateUp(step);
    for (int i = 0; i < 2; ++i) {
      mlp.device->ApplyLinear(step, mlp.swiglu_output.Slice(step.num_tokens), mlp.device_down,
                              mlp.output.Slice(step.num_tokens));
    }
  });
  const auto has_fp8_input = [](bool expected) {
    return testing::Field(&cuda::GemmArgs::has_fp8_input, expected);
  };
  EXPECT_THAT(trace, ElementsAre(has_fp8_input(true), has_fp8_input(true), has_fp8_input(false)));
}

TEST_F(StartUpTest, DecodeStepsCaptureNoGraphAfterWarmUp) {
  TinyModelHarness model(OpenFirstGpu({.deterministic = true}));
  EXPECT_THAT(model.decoder->WarmUp().value(),
              testing::MatchesRegex(
                  R"(ran a step of 48 tokens, tuned .* \(0 skinny\), captured 10 graphs)"));
  GetStatistics() = {};
  const std::vector<RequestParams> requests = TinyModelHarness::MakeRequests();
  const std::vector<GenerationResult> results = model.RunBatched(requests);
  EXPECT_EQ(GetStatistics().num_graph_captures, 0);
  EXPECT_GT(GetStatistics().num_graph_launches, 20);
  EXPECT_EQ(results, TinyModelHarness(OpenFirstGpu({.deterministic = true})).RunBatched(requests));
}

TEST_F(StartUpTest, DeterministicAutotuningAcceptsOnlyBitwiseIdenticalAlgorithms) {
  constexpr int kNumRows = 16;
  constexpr int kNumInputs = 256;
  constexpr int kNumOutputs = 512;
  for (const bool changes_order : {false, true}) {
    const ScopedEnv corruption("CARAVAN_EMULATED_CORRUPT", changes_order ? "order" : "");
    cuda::TestStream stream;
    const auto upload_random_matrix = [&](int num_rows) {
      std::vector<Bf16> values(num_rows * kNumInputs);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = ToBf16(ToUniformFloat(Mix64(i)) - 0.5F);
      return stream.UploadVector(values);
    };
    const cuda::GemmArgs args = {{upload_random_matrix(kNumRows), kNumRows, kNumInputs, kNumInputs},
                                 {upload_random_matrix(kNumOutputs), kNumOutputs, kNumInputs},
                                 Epilogue::kStore,
                                 stream.AllocateArray<float>(kNumRows * kNumOutputs),
                                 kNumOutputs};
    cuda::DeviceArena arena;
    cuda::GemmDispatcher dispatcher(stream.get(), /*compute_capability=*/80, /*deterministic=*/true,
                                    arena);
    ASSERT_OK(dispatcher.InitializeCublasLt());
    ASSERT_OK(cuda::AutotuneGemms(stream.get(), {&args, 1}, absl::InfiniteDuration(), dispatcher));
    GetStatistics() = {};
    ASSERT_OK(dispatcher.RunGemm(args));
    ASSERT_OK(stream.SynchronizeStream());
    EXPECT_THAT(GetStatistics().num_gemms_by_heuristic_index,
                ElementsAre(Key(changes_order ? 0 : 1)));
  }
}

TEST_F(StartUpTest, DeterministicAutotuningSkipsSmallMatrices) {
  const ScopedEnv corruption("CARAVAN_EMULATED_CORRUPT", "order");
  TinyModelHarness model(OpenFirstGpu({.deterministic = true}));
  EXPECT_THAT(model.decoder->WarmUp().value(), testing::HasSubstr("tuned 0 of 0 GEMM cases"));
  const std::vector<RequestParams> requests = TinyModelHarness::MakeRequests();
  EXPECT_EQ(model.RunBatched(requests),
            TinyModelHarness(OpenFirstGpu({.deterministic = true})).RunBatched(requests));
}

TEST_F(StartUpTest, DisablingGraphsCapturesNoneAndChangesNoResult) {
  TinyModelHarness model(OpenFirstGpu({.deterministic = true, .uses_graphs = false}));
  EXPECT_THAT(model.decoder->WarmUp().value(), testing::EndsWith("skinny)"));

  const std::vector<RequestParams> requests = TinyModelHarness::MakeRequests();
  const std::vector<GenerationResult> results = model.RunBatched(requests);
  EXPECT_EQ(GetStatistics().num_graph_captures, 0);
  EXPECT_EQ(GetStatistics().num_graph_launches, 0);
  EXPECT_EQ(results, TinyModelHarness(OpenFirstGpu({.deterministic = true})).RunBatched(requests));
}

// On the emulation's clock, the skinny GEMM takes 2 microseconds for each 16 rows here, and
// cuBLASLt's second heuristic takes half of CARAVAN_EMULATED_GEMM_US.
class AutotunerTest : public StartUpTest {
 protected:
  AutotunerTest() { EXPECT_OK(dispatcher_.InitializeCublasLt()); }

  cuda::AutotuneSummary RunAutotuner(absl::Duration time_limit) {
    return cuda::AutotuneGemms(stream_.get(), {&args_, 1}, time_limit, dispatcher_).value();
  }

  // Returns the GEMM counts by heuristic index, which are empty if the skinny GEMM ran.
  std::map<int, int> RunGemm(int num_rows) {
    GetStatistics() = {};
    cuda::GemmArgs args = args_;
    args.input.num_rows = num_rows;
    EXPECT_OK(dispatcher_.RunGemm(args));
    EXPECT_OK(stream_.SynchronizeStream());
    return GetStatistics().num_gemms_by_heuristic_index;
  }

 private:
  cuda::TestStream stream_;
  cuda::DeviceArena arena_;
  cuda::GemmDispatcher dispatcher_{stream_.get(), /*compute_capability=*/80,
                                   /*deterministic=*/false, arena_};
  const cuda::GemmArgs args_ = {{stream_.AllocateArray<Bf16>(64 * 16), 64, 16, 16},
                                {stream_.AllocateArray<Bf16>(32 * 16), 32, 16},
                                Epilogue::kStore,
                                stream_.AllocateArray<float>(64 * 32),
                                32};
};

TEST_F(AutotunerTest, KeepsTheFastestAlgorithmForEachRowCount) {
  const ScopedEnv gemm_duration_us("CARAVAN_EMULATED_GEMM_US", "10");
  const cuda::AutotuneSummary summary = RunAutotuner(absl::InfiniteDuration());
  EXPECT_EQ(summary.num_cases, 7);
  EXPECT_EQ(summary.num_measured_cases, 7);
  for (const int num_rows : {1, 16, 17, 32}) EXPECT_THAT(RunGemm(num_rows), testing::IsEmpty());
  for (const int num_rows : {33, 64}) EXPECT_THAT(RunGemm(num_rows), ElementsAre(Key(1)));
}

TEST_F(AutotunerTest, FallsBackIfTheTunedAlgorithmRejectsARowCount) {
  const ScopedEnv gemm_duration_us("CARAVAN_EMULATED_GEMM_US", "2");
  RunAutotuner(absl::InfiniteDuration());
  for (int launch = 0; launch < 2; ++launch) EXPECT_THAT(RunGemm(61), ElementsAre(Key(0)));
  EXPECT_THAT(RunGemm(62), ElementsAre(Key(1)));
}

TEST_F(AutotunerTest, ChoosesCublasLtForOneRowIfItIsFaster) {
  const ScopedEnv gemm_duration_us("CARAVAN_EMULATED_GEMM_US", "2");
  EXPECT_EQ(RunAutotuner(absl::InfiniteDuration()).num_skinny_cases, 0);
  EXPECT_THAT(RunGemm(1), ElementsAre(Key(1)));
}

TEST_F(AutotunerTest, KeepsTheDefaultsAfterItsTimeLimit) {
  EXPECT_EQ(RunAutotuner(absl::ZeroDuration()).num_measured_cases, 0);
  EXPECT_THAT(RunGemm(16), testing::IsEmpty());
  EXPECT_THAT(RunGemm(17), ElementsAre(Key(0)));
}

}  // namespace
}  // namespace caravan
