#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "tests/support/labels.h"
#include "tests/support/testing.h"

namespace caravan {

struct DeviceVariant {
  std::string name;
  std::function<std::unique_ptr<Device>()> create;
  // Whether the device may round ApplyLinearSwiGlu's projections and dequantized int8 weights to
  // bf16.
  bool rounds_to_bf16 = false;
  // Whether both operands of a GEMM are int16 with scales.
  bool uses_int16_gemm = false;

  friend void PrintTo(const DeviceVariant& variant, std::ostream* output_stream) {
    *output_stream << variant.name;
  }
};

// Each test program defines both functions. The first variant is the server's default.
std::vector<DeviceVariant> GetDeviceVariants();
DeviceSet GetDeviceSetUnderTest();

using DeviceTest = testing::TestWithParam<DeviceVariant>;

#define TEST_ON_EVERY_DEVICE(suite)                                           \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(GetDeviceVariants()), \
                           testing::PrintToStringParamName())

// The maximum relative errors of rounding.
inline constexpr double kBf16Error = 0x1p-8;
inline constexpr double kFloatError = 0x1p-24;
inline constexpr double kInt16Error = 1.002 * 0x1p-15;  // Of the L2 norm of a quantization group.

// The expected difference of a random model's log-probabilities in two runs that round differently.
// Each of 7 tensors in a layer, and the final norm's, is rounded to bf16 in one run or both. Those
// errors are independent, and each moves a logit by up to that fraction of the logits' deviation.
inline double EstimateLogprobDeviation(int num_layers) {
  constexpr double kLogitDeviation = 3;
  return kBf16Error * kLogitDeviation * std::sqrt(2 * (7 * num_layers + 1));
}

struct HostMatrix {
  // Uniform in (-scale, scale), and exact both in bf16 and as int16 weights.
  static HostMatrix MakeRandom(int num_rows, int num_columns, uint64_t seed, float scale = 1);
  static HostMatrix MakeIdentity(int dimension);

  float& at(int row, int column) { return values[row * num_columns + column]; }
  float at(int row, int column) const { return values[row * num_columns + column]; }
  TensorView view() const;

  int num_rows;
  int num_columns;
  std::vector<float> values;
};

inline constexpr int kNumTestBlocks = 128;

// A small shape that fits the tests' batches.
ModelShape MakeTestShape();

// The first `num_tokens` token ids as one sequence, in the first blocks.
Batch MakeSequentialBatch(int num_tokens, int tokens_per_block);

// A device with an executor and a KV pool, whose errors fail the test. EmbedTokens loads the
// inputs, as the rows of a table.
class DeviceHarness {
 public:
  DeviceHarness(const DeviceVariant& variant, const ModelShape& shape,
                DType weight_dtype = DType::kBf16, int num_blocks = kNumTestBlocks);

  Ops* operator->() const { return &device_->ops(); }
  Device& device() const { return *device_; }
  StepExecutor& executor() const { return *executor_; }
  KvPool& kv_pool() const { return *kv_pool_; }

  // Unless the weight type is kBf16, quantizes `matrix` as a weight-only checkpoint would.
  Matrix LoadMatrix(const HostMatrix& matrix);
  Matrix LoadMatrix(const QuantizedMatrix& matrix, MatrixKind kind = MatrixKind::kLinear);
  Vector LoadVector(const HostMatrix& row);
  // Both allocate `limits.max_num_tokens` rows.
  Fp32Tensor AllocateFp32Tensor(int num_columns);
  GemmInput AllocateGemmInput(int num_columns);
  HostMatrix ReadTensor(Fp32Tensor values);

  absl::Status SubmitStep(const Batch& batch, StepExecutor::Phase forward,
                          StepExecutor::Phase sampling = SkipPhase);
  std::vector<SampleResult> RunStep(const Batch& batch, StepExecutor::Phase forward,
                                    StepExecutor::Phase sampling = SkipPhase);

 private:
  static void SkipPhase(StepContext& /*step*/) {}

  const ModelShape shape_;
  const DType weight_dtype_;
  const std::unique_ptr<Device> device_;
  const std::unique_ptr<KvPool> kv_pool_;
  const std::unique_ptr<StepExecutor> executor_;
};

}  // namespace caravan
