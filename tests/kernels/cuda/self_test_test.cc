// The start-up self-test passes on a correct GPU or emulation.

#include <iostream>

#include "tests/kernels/cuda/self_test_runner.h"

namespace caravan {
namespace {

using SelfTestConfigTest = testing::TestWithParam<SelfTestConfig>;

// Half the tolerance leaves a margin for GPUs that accumulate in another order.
TEST_P(SelfTestConfigTest, PassesWithinHalfTheTolerance) {
  const ScopedComputeCapability compute_capability(90);
  const absl::StatusOr<double> error_ratio = RunSelfTestOnFirstGpu(GetParam());
  ASSERT_OK(error_ratio);
  std::cout << "The largest error is " << *error_ratio << " of its tolerance\n";
  EXPECT_LT(*error_ratio, 0.5);
}

INSTANTIATE_TEST_SUITE_P(
    With, SelfTestConfigTest,
    testing::Values(SelfTestConfig{128, 4, DType::kBf16, DType::kBf16},
                    SelfTestConfig{64, 8, DType::kBf16, DType::kInt8},
                    SelfTestConfig{128, 1, DType::kInt8, DType::kInt8},
                    SelfTestConfig{64, 3, DType::kInt4, DType::kBf16},
                    SelfTestConfig{64, 1, DType::kFp8, DType::kBf16},
                    SelfTestConfig{80, 2, DType::kBf16, DType::kInt8, 30},
                    SelfTestConfig{64, 2, DType::kBf16, DType::kBf16, 32, /*has_adapters=*/true},
                    SelfTestConfig{64, 1, DType::kFp8, DType::kBf16, 32, /*has_adapters=*/true},
                    SelfTestConfig{256, 2, DType::kBf16, DType::kBf16},
                    SelfTestConfig{64, 20, DType::kBf16, DType::kBf16}));

TEST(SelfTestOptionsTest, PassesWithDeterministicGemmsAndWithoutGraphs) {
  EXPECT_OK(RunSelfTestOnFirstGpu(kSmallSelfTestConfig, {.deterministic = true}));
  EXPECT_OK(RunSelfTestOnFirstGpu(kSmallSelfTestConfig, {.uses_graphs = false}));
}

}  // namespace
}  // namespace caravan
