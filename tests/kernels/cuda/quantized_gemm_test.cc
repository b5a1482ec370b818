// The paths of quantized GEMMs that only a GPU has. quantized_linear_test.cc covers the formats.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/self_test/random_weights.h"
#include "tests/kernels/cuda/fp8_mlp_harness.h"
#include "tests/kernels/exact_product.h"

namespace caravan {
namespace {

// Of the sum of the products' magnitudes. FP8 tensor cores accumulate with about 14 bits.
constexpr double kFp8AccumulationError = 0x1p-11;

struct BoundedValue {
  double value = 0;
  double max_error = 0;
};

// Returns the activations that a GEMM of `num_rows` rows multiplies by `weights`.
HostMatrix ReadRoundedInput(Device& device, GemmInput input, int num_rows, const Matrix& weights) {
  HostMatrix matrix = {num_rows, input.num_columns,
                       device.CopyToHost(input.Slice(num_rows)).value()};
  if (!weights.format.uses_8bit_activations || num_rows <= 16) return matrix;
  for (int row = 0; row < num_rows; ++row) {
    const std::span values(&matrix.at(row, 0), matrix.num_columns);
    const float abs_max = std::abs(std::ranges::max(values, {}, [](float x) { return x * x; }));
    for (float& value : values) {
      value = FromFp8(ToFp8(value * (kMaxFp8 / abs_max))) * (abs_max / kMaxFp8);
    }
  }
  return matrix;
}

// The bound allows one rounding to bf16: of the result, or else of each weight.
BoundedValue ComputeBoundedDot(const HostMatrix& input, int row, const QuantizedMatrix& weights,
                               int output) {
  const ExactProduct product = ComputeExactProduct(input, row, weights, output);
  return {product.value, product.sum_of_magnitudes * (kBf16Error + kFp8AccumulationError)};
}

// The rows of the first size take several iterations of the skinny GEMM's K loop, with prefetching.
// The second size is dequantized in two slices.
LABELED_TEST(GroupedGemmTest, LongRowsAndSlicedOutputsMatchReference, kComputeSanitizerLabel) {
  for (const auto [num_rows, num_inputs, num_outputs] :
       {std::array{9, 6304, 24}, {17, 64, 16390}}) {
    for (const DType dtype : {DType::kInt4, DType::kInt8, DType::kFp8}) {
      DeviceHarness device(GetDeviceVariants().front(), MakeTestShape());
      const QuantizedMatrix weights = MakeRandomQuantizedMatrix(
          {1, num_outputs, num_inputs, dtype, /*group_size=*/num_inputs == 64 ? 32 : 256});
      const Matrix device_weights = device.LoadMatrix(weights);
      const Matrix table = device.LoadMatrix(HostMatrix::MakeRandom(num_rows, num_inputs, 2));
      const Vector norm_weight = device.LoadVector(HostMatrix::MakeRandom(1, num_inputs, 3));
      const Fp32Tensor embeddings = device.AllocateFp32Tensor(num_inputs);
      const GemmInput input = device.AllocateGemmInput(num_inputs);
      const Fp32Tensor output = device.AllocateFp32Tensor(num_outputs);
      device.RunStep(MakeSequentialBatch(num_rows, 16), [&](StepContext& step) {
        device->EmbedTokens(step, table, 0, /*scale=*/1, embeddings.Slice(num_rows));
        device->ApplyRmsNorm(step, embeddings.Slice(num_rows), norm_weight, 0,
                             input.Slice(num_rows));
        device->ApplyLinear(step, input.Slice(num_rows), device_weights, output.Slice(num_rows));
      });
      const HostMatrix lhs = ReadRoundedInput(device.device(), input, num_rows, device_weights);
      const HostMatrix actual = device.ReadTensor(output.Slice(num_rows));
      for (int i = 0; i < num_outputs; ++i) {
        const BoundedValue dot = ComputeBoundedDot(lhs, i % num_rows, weights, i);
        // The skinny GEMM does not round the weights.
        ASSERT_NEAR(actual.at(i % num_rows, i), dot.value,
                    dot.max_error / (num_rows <= 16 ? 256 : 1))
            << GetDTypeName(dtype) << ", output " << i;
      }
    }
  }
}

class Fp8GemmTest : public testing::TestWithParam<int> {
 protected:
  // Checks evenly spaced rows, including the first and the last.
  static void ExpectMlpMatchesReference(Fp8MlpHarness& mlp, int num_rows, int num_gemms) {
    SCOPED_TRACE(absl::StrCat(num_rows, " rows, ", mlp.down.num_rows, " outputs"));
    Device& device = mlp.device.device();
    const HostMatrix output = mlp.RunMlp(num_rows, num_gemms);
    const HostMatrix input =
        ReadRoundedInput(device, mlp.norm_output, num_rows, mlp.device_gate_up);
    const HostMatrix down_input =
        ReadRoundedInput(device, mlp.swiglu_output, num_rows, mlp.device_down);
    const std::vector<float> swiglu = device.CopyToHost(mlp.swiglu_output.Slice(num_rows)).value();
    constexpr int kWidth = Fp8MlpHarness::kIntermediateSize;
    for (const int row : {0, num_rows / 2, num_rows - 1}) {
      for (int i = 0; i < kWidth; ++i) {
        const BoundedValue gate = ComputeBoundedDot(input, row, mlp.gate_up, i);
        const BoundedValue up = ComputeBoundedDot(input, row, mlp.gate_up, kWidth + i);
        const double silu = gate.value / (1 + std::exp(-gate.value));
        // The slope of silu is at most 1.1.
        ASSERT_NEAR(swiglu[row * kWidth + i], silu * up.value,
                    1.1 * gate.max_error * std::abs(up.value) + up.max_error * std::abs(silu) +
                        kBf16Error * std::abs(silu * up.value));
      }
      for (int i = 0; i < output.num_columns; ++i) {
        const BoundedValue dot = ComputeBoundedDot(down_input, row, mlp.down, i);
        ASSERT_NEAR(output.at(row, i), num_gemms * dot.value, num_gemms * dot.max_error);
      }
    }
  }

 private:
  const ScopedComputeCapability compute_capability_{GetParam()};
};

LABELED_TEST_P(Fp8GemmTest, MatchesReferenceWithPerTokenScales, kComputeSanitizerLabel) {
  for (const int num_outputs : {48, 21}) {
    Fp8MlpHarness mlp(num_outputs);
    for (const int num_rows : {3, 17, 259}) {
      ExpectMlpMatchesReference(mlp, num_rows, /*num_gemms=*/2);
    }
  }
}

TEST_P(Fp8GemmTest, MatchesReferenceWithSeveralSlicesOfOutputs) {
  Fp8MlpHarness mlp(16390);
  ExpectMlpMatchesReference(mlp, 17, /*num_gemms=*/1);
}

TEST_P(Fp8GemmTest, FusedAndSeparateQuantizationAreBitwiseIdentical) {
  Fp8MlpHarness mlp(48);
  std::vector<float> expected = mlp.RunMlp(20).values;
  for (float& value : expected) value *= 2;
  EXPECT_EQ(mlp.RunMlp(20, /*num_gemms=*/2).values, expected);
}

TEST_P(Fp8GemmTest, DeterministicModeIsBatchInvariant) {
  Fp8MlpHarness mlp(48, {.deterministic = true});
  const std::vector<float> expected = mlp.RunMlp(259).values;
  for (const int num_rows : {1, 16, 17}) {
    EXPECT_THAT(mlp.RunMlp(num_rows).values,
                testing::ElementsAreArray(expected.data(), num_rows * 48));
  }
}

TEST_P(Fp8GemmTest, ZeroAndNonFiniteRowsAffectNoOtherRow) {
  constexpr int kNumRows = 20;
  Fp8MlpHarness mlp(48);
  const HostMatrix expected = mlp.RunMlp(kNumRows);
  HostMatrix table = HostMatrix::MakeRandom(kNumRows, Fp8MlpHarness::kHiddenSize, 3);
  std::fill_n(table.values.begin(), table.num_columns, 0);
  table.at(1, 5) = INFINITY;
  mlp.table = mlp.device.LoadMatrix(table);
  const HostMatrix actual = mlp.RunMlp(kNumRows);
  for (int i = 0; i < actual.num_columns; ++i) {
    EXPECT_EQ(actual.at(0, i), 0);
    EXPECT_THAT(actual.at(1, i), testing::IsNan());
    for (int row = 2; row < kNumRows; ++row) ASSERT_EQ(actual.at(row, i), expected.at(row, i));
  }
}

TEST_P(Fp8GemmTest, GatherRowsInvalidatesTheQuantizedCopy) {
  constexpr int kNumRows = 20;
  Fp8MlpHarness mlp(48);
  const std::vector<float> all_rows = mlp.RunMlp(kNumRows).values;
  Batch batch = MakeSequentialBatch(kNumRows, 16);
  for (int i = 1; i < kNumRows; ++i) batch.samples.push_back({.token_index = i});
  mlp.device.RunStep(batch, [&](StepContext& step) {
    mlp.RunGateUp(step);
    mlp.device->GatherRows(step, mlp.swiglu_output.Slice(kNumRows));
    mlp.device->ApplyLinear(step, mlp.swiglu_output.Slice(kNumRows), mlp.device_down,
                            mlp.output.Slice(kNumRows));
  });
  EXPECT_THAT(mlp.device.ReadTensor(mlp.output.Slice(kNumRows - 1)).values,
              testing::ElementsAreArray(std::span(all_rows).subspan(48)));
}

INSTANTIATE_TEST_SUITE_P(OnComputeCapability, Fp8GemmTest, testing::Values(80, 89, 90),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace caravan
