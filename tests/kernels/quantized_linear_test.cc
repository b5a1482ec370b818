#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/numbers.h"
#include "tests/kernels/device_harness.h"
#include "tests/kernels/exact_product.h"

namespace caravan {
namespace {

constexpr int kWholeRow = 1 << 20;

struct FormatCase {
  DType dtype;
  int group_size;
  bool has_zero_points = false;
  bool has_input_indices = false;
  bool allows_8bit_activations = true;
};

constexpr std::array<FormatCase, 15> kFormatCases = {{
    {DType::kInt4, 256, true},
    {DType::kInt4, 128, true, true},
    {DType::kInt4, 96, true},
    {DType::kInt4, 64},
    {DType::kInt4, 32, true},
    {DType::kInt4, kWholeRow},
    {DType::kInt8, kWholeRow},
    {DType::kInt8, 32},
    {DType::kInt8, 128, false, true},
    {DType::kInt8, 96, true, false, false},
    {DType::kInt8, kWholeRow, true, true, false},
    {DType::kFp8, kWholeRow},
    {DType::kFp8, kWholeRow, false, false, false},
    {DType::kFp8, 128},
    {DType::kFp8, 32, false, true},
}};

std::string DescribeFormat(const FormatCase& format) {
  return absl::StrFormat(
      "%s, group size %d, zero points %d, input indices %d, 8-bit activations %d",
      GetDTypeName(format.dtype), format.group_size, format.has_zero_points,
      format.has_input_indices, format.allows_8bit_activations);
}

// Every field takes its whole range. With input indices, the inputs are in reverse order, after
// padding columns whose codes are not zero.
QuantizedMatrix MakeRandomWeights(const FormatCase& format, int num_outputs, int num_inputs) {
  const int num_padding_columns = format.has_input_indices ? kSubgroupSize - 8 : 0;
  QuantizedMatrix matrix = QuantizedMatrix::Allocate(
      format.dtype, num_outputs, num_inputs + num_padding_columns, format.group_size);
  matrix.allows_8bit_activations = format.allows_8bit_activations;
  uint64_t counter = 0;
  const int num_codes = format.dtype == DType::kInt4 ? 16 : 256;
  for (uint8_t& code : matrix.codes) {
    code = Mix64(counter++) % num_codes;
    if (format.dtype == DType::kFp8 && (code & 0x7f) == 0x7f) code = 0;
  }
  for (float& scale : matrix.scales) scale = (0.25F + ToUniformFloat(Mix64(counter++))) / 4096;
  for (uint8_t& multiplier : matrix.multipliers) multiplier = 1 + Mix64(counter++) % 16;
  for (uint8_t& zero_point : matrix.zero_points) {
    if (format.has_zero_points) zero_point = Mix64(counter++) % num_codes;
  }
  if (format.has_input_indices) {
    matrix.num_inputs = num_inputs;
    matrix.input_indices.assign(matrix.num_columns, kPaddingInput);
    std::iota(matrix.input_indices.rend() - num_padding_columns - num_inputs,
              matrix.input_indices.rend() - num_padding_columns, 0);
    return matrix;
  }
  for (int row = 0; row < num_outputs; ++row) {
    for (int column = num_inputs; column < matrix.num_columns; ++column) {
      const int granularity = format.dtype == DType::kInt4 ? kSubgroupSize : matrix.group_size;
      const int zero_point_index =
          row * CeilDiv(matrix.num_columns, granularity) + column / granularity;
      matrix.GetCodes(row)[column] =
          format.dtype == DType::kFp8 ? 0 : matrix.zero_points[zero_point_index];
    }
  }
  return matrix;
}

// Every fourth value is 2 or -2, and the others are 0. RMSNorm and every device's quantization of
// activations preserve such a row.
HostMatrix MakeExactActivations(int num_rows, int num_inputs) {
  HostMatrix activations = HostMatrix::MakeRandom(num_rows, num_inputs, 1);
  for (int row = 0; row < num_rows; ++row) {
    for (int i = 0; i < num_inputs; ++i) {
      activations.at(row, i) = (row + i) % 4 == 0 ? std::copysign(2.0F, activations.at(row, i)) : 0;
    }
  }
  return activations;
}

HostMatrix MakeConstantRow(int num_columns, float value) {
  return {1, num_columns, std::vector<float>(num_columns, value)};
}

struct QuantizedGemmResult {
  HostMatrix activations;  // As the GEMM received them.
  HostMatrix output;
};

// The activations are the RMSNorm of `rows`. With kAdd, the product is accumulated twice.
QuantizedGemmResult RunQuantizedGemm(const DeviceVariant& variant, const HostMatrix& rows,
                                     const HostMatrix& norm_weight, const QuantizedMatrix& weights,
                                     Epilogue epilogue = Epilogue::kStore) {
  DeviceHarness device(variant, MakeTestShape());
  const bool is_gated = epilogue == Epilogue::kSwiGlu;
  const Matrix table = device.LoadMatrix(rows);
  const Vector device_norm_weight = device.LoadVector(norm_weight);
  const Matrix matrix =
      device.LoadMatrix(weights, is_gated ? MatrixKind::kGated : MatrixKind::kLinear);
  const Fp32Tensor embeddings = device.AllocateFp32Tensor(rows.num_columns);
  const GemmInput operands = device.AllocateGemmInput(rows.num_columns);
  const Fp32Tensor output = device.AllocateFp32Tensor(weights.num_rows);
  const GemmInput gated_output = device.AllocateGemmInput(weights.num_rows / 2);
  device.RunStep(MakeSequentialBatch(rows.num_rows, 16), [&](StepContext& step) {
    const GemmInput input = operands.Slice(step.num_tokens);
    device->EmbedTokens(step, table, 0, /*scale=*/1, embeddings.Slice(step.num_tokens));
    device->ApplyRmsNorm(step, embeddings.Slice(step.num_tokens), device_norm_weight, 0, input);
    if (is_gated) {
      return device->ApplyLinearSwiGlu(step, input, matrix, {},
                                       gated_output.Slice(step.num_tokens));
    }
    device->ApplyLinear(step, input, matrix, output.Slice(step.num_tokens));
    if (epilogue == Epilogue::kAdd) {
      device->ApplyLinearAdd(step, input, matrix, output.Slice(step.num_tokens));
    }
  });
  const auto read_tensor = [&](auto tensor) {
    return HostMatrix{rows.num_rows, tensor.num_columns,
                      device.device().CopyToHost(tensor.Slice(rows.num_rows)).value()};
  };
  return {read_tensor(operands), is_gated ? read_tensor(gated_output) : read_tensor(output)};
}

// A device that rounds each weight to bf16 makes independent errors, which stay within 4 sigma.
double GetMaxError(const DeviceVariant& variant, const ExactProduct& product) {
  return 64 * kFloatError * product.sum_of_magnitudes + 1e-7 +
         (variant.rounds_to_bf16 ? 2.5 * kBf16Error * std::sqrt(product.sum_of_squares) : 0);
}

using QuantizedLinearTest = DeviceTest;

// The sizes cover the tiles, tasks and panels, a short last group, and a half-empty last block.
TEST_P(QuantizedLinearTest, EveryFormatMatchesItsDequantizedWeights) {
  constexpr std::array<std::array<int, 3>, 6> kSizes = {
      {{1, 584, 72}, {2, 8, 8}, {3, 96, 24}, {5, 1064, 16}, {19, 264, 72}, {40, 128, 24}}};
  for (const FormatCase& format : kFormatCases) {
    for (const auto [num_rows, num_inputs, num_outputs] : kSizes) {
      const QuantizedMatrix weights = MakeRandomWeights(format, num_outputs, num_inputs);
      const auto [activations, output] =
          RunQuantizedGemm(GetParam(), MakeExactActivations(num_rows, num_inputs),
                           MakeConstantRow(num_inputs, 1), weights, Epilogue::kAdd);
      for (int i = 0; i < num_rows * num_outputs; ++i) {
        const ExactProduct product =
            ComputeExactProduct(activations, i / num_outputs, weights, i % num_outputs);
        ASSERT_NEAR(output.values[i] / 2, product.value, GetMaxError(GetParam(), product))
            << DescribeFormat(format) << ", " << num_rows << " rows, element " << i;
      }
    }
  }
}

TEST_P(QuantizedLinearTest, SwiGluMatchesItsDequantizedWeights) {
  constexpr int kNumInputs = 160;
  constexpr int kNumOutputs = 40;
  for (const FormatCase& format : kFormatCases) {
    for (const int num_rows : {2, 19}) {
      const QuantizedMatrix weights = MakeRandomWeights(format, 2 * kNumOutputs, kNumInputs);
      const auto [activations, output] =
          RunQuantizedGemm(GetParam(), MakeExactActivations(num_rows, kNumInputs),
                           MakeConstantRow(kNumInputs, 1), weights, Epilogue::kSwiGlu);
      for (int i = 0; i < num_rows * kNumOutputs; ++i) {
        const int row = i / kNumOutputs;
        const ExactProduct gate = ComputeExactProduct(activations, row, weights, i % kNumOutputs);
        const ExactProduct up =
            ComputeExactProduct(activations, row, weights, kNumOutputs + i % kNumOutputs);
        const double silu = gate.value / (1 + std::exp(-gate.value));
        // The gate, the up projection and the result may each be rounded to bf16.
        const double max_error = 1.1 * GetMaxError(GetParam(), gate) * (std::abs(up.value) + 0.01) +
                                 GetMaxError(GetParam(), up) * std::abs(silu) +
                                 3.1 * kBf16Error * std::abs(gate.value * up.value);
        ASSERT_NEAR(output.values[i], silu * up.value, max_error)
            << DescribeFormat(format) << ", " << num_rows << " rows, element " << i;
      }
    }
  }
}

// Constant activations and extreme weights give the largest sums, in both directions.
TEST_P(QuantizedLinearTest, ExtremeInt4SumsDoNotOverflow) {
  constexpr int kNumInputs = 512;
  QuantizedMatrix weights = QuantizedMatrix::Allocate(DType::kInt4, 8, kNumInputs, 256);
  std::ranges::fill(weights.scales, 1);
  std::ranges::fill(weights.multipliers, 16);
  for (int output = 0; output < weights.num_rows; ++output) {
    std::fill_n(weights.GetCodes(output), kNumInputs, output % 2 * 15);
    std::fill_n(&weights.zero_points[output * weights.num_subgroups()], weights.num_subgroups(),
                15 - output % 2 * 15);
  }
  const HostMatrix ones = MakeConstantRow(kNumInputs, 1);
  const HostMatrix output = RunQuantizedGemm(GetParam(), ones, ones, weights).output;
  constexpr double kMaxSum = kNumInputs * 15 * 16;
  for (int i = 0; i < weights.num_rows; ++i) {
    // Half a step of activations that have at least 67 steps.
    EXPECT_NEAR(output.at(0, i), i % 2 == 0 ? -kMaxSum : kMaxSum, kMaxSum * 0.5 / 67);
  }
}

// The outliers' weights are zero, so the result depends only on the other inputs.
TEST_P(QuantizedLinearTest, ActivationOutliersPreserveThePrecisionOfTheOtherInputs) {
  constexpr int kNumInputs = 512;
  constexpr int kOutlierPeriod = 100;
  for (const DType dtype : {DType::kInt4, DType::kInt8}) {
    QuantizedMatrix weights = MakeRandomWeights({dtype, 256}, 32, kNumInputs);
    for (const float outlier_factor : {1, 100, 1000}) {
      HostMatrix norm_weight = MakeConstantRow(kNumInputs, 1);
      for (int i = 0; i < kNumInputs; i += kOutlierPeriod) {
        norm_weight.at(0, i) = outlier_factor;
        for (int output = 0; output < weights.num_rows; ++output) {
          weights.GetCodes(output)[i] = weights.zero_points.front();
        }
      }
      const auto [activations, output] = RunQuantizedGemm(
          GetParam(), HostMatrix::MakeRandom(7, kNumInputs, 1), norm_weight, weights);
      double squared_error = 0;
      double sum_of_squares = 0;
      for (int i = 0; i < std::ssize(output.values); ++i) {
        const double expected_value =
            ComputeExactProduct(activations, i / weights.num_rows, weights, i % weights.num_rows)
                .value;
        squared_error += std::pow(output.values[i] - expected_value, 2);
        sum_of_squares += expected_value * expected_value;
      }
      // One int8 scale for a whole group would give errors of 0.3 and 1.
      EXPECT_LT(std::sqrt(squared_error / sum_of_squares), outlier_factor == 1 ? 0.01 : 0.08)
          << GetDTypeName(dtype) << ", outlier_factor " << outlier_factor;
    }
  }
}

TEST_P(QuantizedLinearTest, EmbedDequantizesTableRows) {
  constexpr int kNumTokens = 70;
  constexpr int kNumColumns = 328;
  for (const DType dtype : {DType::kInt8, DType::kFp8}) {
    DeviceHarness device(GetParam(), MakeTestShape());
    const QuantizedMatrix table = MakeRandomWeights({dtype, kWholeRow}, kNumTokens, kNumColumns);
    const Matrix device_table = device.LoadMatrix(table);
    const Fp32Tensor output = device.AllocateFp32Tensor(kNumColumns);
    device.RunStep(MakeSequentialBatch(kNumTokens, 16), [&](StepContext& step) {
      device->EmbedTokens(step, device_table, 0, /*scale=*/1, output.Slice(step.num_tokens));
    });
    std::vector<float> expected_values(size_t{kNumTokens} * kNumColumns);
    for (size_t row = 0; row < kNumTokens; ++row) {
      table.DequantizeRow(row, &expected_values[row * kNumColumns]);
    }
    EXPECT_EQ(device.ReadTensor(output.Slice(kNumTokens)).values, expected_values);
  }
}

// A GPU is batch-invariant only within the rows of its skinny GEMM.
TEST_P(QuantizedLinearTest, ARowsResultDoesNotDependOnTheOtherRows) {
  constexpr int kNumInputs = 328;
  const HostMatrix rows = HostMatrix::MakeRandom(GetParam().rounds_to_bf16 ? 5 : 41, kNumInputs, 1);
  HostMatrix norm_weight = HostMatrix::MakeRandom(1, kNumInputs, 2);
  norm_weight.at(0, 3) = 64;  // An outlier in some rows.
  for (const FormatCase& format : kFormatCases) {
    const QuantizedMatrix weights = MakeRandomWeights(format, 24, kNumInputs);
    const HostMatrix expected_output =
        RunQuantizedGemm(GetParam(), rows, norm_weight, weights).output;
    for (const int num_rows : {1, 2, 3}) {
      const HostMatrix last_rows = {
          num_rows, kNumInputs, {rows.values.end() - num_rows * kNumInputs, rows.values.end()}};
      const HostMatrix output =
          RunQuantizedGemm(GetParam(), last_rows, norm_weight, weights).output;
      ASSERT_TRUE(
          std::equal(output.values.rbegin(), output.values.rend(), expected_output.values.rbegin()))
          << DescribeFormat(format) << ", " << num_rows << " rows";
    }
  }
}

TEST_ON_EVERY_DEVICE(QuantizedLinearTest);

}  // namespace
}  // namespace caravan
