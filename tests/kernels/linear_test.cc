#include <algorithm>
#include <array>
#include <cmath>

#include "base/numbers.h"
#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

constexpr float kEpsilon = 0.01F;

struct GemmSize {
  int num_rows;
  int num_inputs;
  int num_outputs;
};

// Covers both sides of every tile, task and panel boundary.
constexpr std::array<GemmSize, 13> kGemmSizes = {{{1, 8, 8},
                                                  {2, 64, 64},
                                                  {2, 16, 1032},
                                                  {3, 72, 40},
                                                  {4, 200, 136},
                                                  {5, 576, 192},
                                                  {6, 24, 72},
                                                  {7, 136, 200},
                                                  {9, 2120, 24},
                                                  {16, 40, 72},
                                                  {18, 128, 56},
                                                  {19, 1032, 128},
                                                  {77, 88, 264}}};

struct ReferenceDot {
  double value = 0;
  double max_error = 0;  // The error bound of accumulating in float.
};

ReferenceDot ComputeReferenceDot(const HostMatrix& lhs, int row, const HostMatrix& weights,
                                 int channel) {
  ReferenceDot dot;
  for (int i = 0; i < lhs.num_columns; ++i) {
    const double product = static_cast<double>(lhs.at(row, i)) * weights.at(channel, i);
    dot.value += product;
    dot.max_error += std::abs(product) * lhs.num_columns * kFloatError;
  }
  return dot;
}

// Returns the maximum int16 quantization error in `row`, or 0 if the back end does not use int16.
double GetInt16ErrorBound(const DeviceVariant& variant, const HostMatrix& matrix, int row) {
  return variant.uses_int16_gemm
             ? kInt16Error * std::sqrt(ComputeReferenceDot(matrix, row, matrix, row).value)
             : 0;
}

// Multiplies `row` by `weights`. `row` is loaded as the weight of an RMSNorm of a constant
// input, so its values need not be representable in the embedding table.
HostMatrix RunSingleRowGemm(const DeviceVariant& variant, DType dtype, const HostMatrix& row,
                            const HostMatrix& weights) {
  DeviceHarness device(variant, MakeTestShape(), dtype);
  const Fp32Tensor token_embeddings = device.AllocateFp32Tensor(row.num_columns);
  const GemmInput operands = device.AllocateGemmInput(row.num_columns);
  const Fp32Tensor output = device.AllocateFp32Tensor(weights.num_rows);
  const Matrix table =
      device.LoadMatrix({1, row.num_columns, std::vector<float>(row.num_columns, 127)});
  const Vector norm_weight = device.LoadVector(row);
  const Matrix device_weights = device.LoadMatrix(weights);
  device.RunStep(MakeSequentialBatch(1, 16), [&](StepContext& step) {
    device->EmbedTokens(step, table, 0, /*scale=*/1, token_embeddings.Slice(step.num_tokens));
    device->ApplyRmsNorm(step, token_embeddings.Slice(step.num_tokens), norm_weight, 0,
                         operands.Slice(step.num_tokens));
    device->ApplyLinear(step, operands.Slice(step.num_tokens), device_weights,
                        output.Slice(step.num_tokens));
  });
  return device.ReadTensor(output.Slice(1));
}

// Produces GEMM operands by applying RMSNorm to random rows, and reads back their rounded values.
class LinearHarness {
 public:
  LinearHarness(const DeviceVariant& variant, GemmSize gemm_size)
      : device(variant, MakeTestShape()),
        values(HostMatrix::MakeRandom(gemm_size.num_rows, gemm_size.num_inputs, 1, 3)),
        norm_weight(HostMatrix::MakeRandom(1, gemm_size.num_inputs, 2, 2)),
        table_(device.LoadMatrix(values)),
        identity_(device.LoadMatrix(HostMatrix::MakeIdentity(gemm_size.num_inputs))),
        device_norm_weight_(device.LoadVector(norm_weight)),
        token_embeddings_(device.AllocateFp32Tensor(gemm_size.num_inputs)),
        operands_(device.AllocateGemmInput(gemm_size.num_inputs)),
        float_operands_(device.AllocateFp32Tensor(gemm_size.num_inputs)) {}

  // Calls `run_ops` within one step, and returns the values of its GemmInput argument.
  HostMatrix RunStep(absl::FunctionRef<void(StepContext&, GemmInput)> run_ops) {
    device.RunStep(MakeSequentialBatch(values.num_rows, 16), [&](StepContext& step) {
      device->EmbedTokens(step, table_, 0, /*scale=*/1, token_embeddings_.Slice(step.num_tokens));
      device->ApplyRmsNorm(step, token_embeddings_.Slice(step.num_tokens), device_norm_weight_,
                           kEpsilon, operands_.Slice(step.num_tokens));
      device->ApplyLinear(step, operands_.Slice(step.num_tokens), identity_,
                          float_operands_.Slice(step.num_tokens));
      run_ops(step, operands_.Slice(step.num_tokens));
    });
    return device.ReadTensor(float_operands_.Slice(values.num_rows));
  }

  DeviceHarness device;
  const HostMatrix values;
  const HostMatrix norm_weight;

 private:
  const Matrix table_;
  const Matrix identity_;
  const Vector device_norm_weight_;
  const Fp32Tensor token_embeddings_;
  const GemmInput operands_;
  const Fp32Tensor float_operands_;
};

using LinearTest = DeviceTest;

TEST_P(LinearTest, EmbedCopiesTableRowForEachToken) {
  DeviceHarness device(GetParam(), MakeTestShape());
  const HostMatrix table = HostMatrix::MakeRandom(131, 72, 1);
  const Matrix device_table = device.LoadMatrix(table);
  const Fp32Tensor output = device.AllocateFp32Tensor(72);
  Batch batch = MakeSequentialBatch(5, 16);
  batch.tokens = {130, 0, 64, 15, 130};
  device.RunStep(batch, [&](StepContext& step) {
    device->EmbedTokens(step, device_table, 0, /*scale=*/1, output.Slice(step.num_tokens));
  });

  const HostMatrix token_embeddings = device.ReadTensor(output.Slice(5));
  for (int row = 0; row < 5; ++row) {
    for (int i = 0; i < 72; ++i)
      ASSERT_EQ(token_embeddings.at(row, i), table.at(batch.tokens[row], i));
  }
}

LABELED_TEST_P(LinearTest, RmsNormMatchesReference, kComputeSanitizerLabel) {
  for (const GemmSize gemm_size : kGemmSizes) {
    LinearHarness harness(GetParam(), gemm_size);
    const HostMatrix norm_output = harness.RunStep([](StepContext&, GemmInput) {});
    for (int row = 0; row < gemm_size.num_rows; ++row) {
      const double sum_of_squares =
          ComputeReferenceDot(harness.values, row, harness.values, row).value;
      const double int16_error = GetInt16ErrorBound(GetParam(), norm_output, row);
      for (int i = 0; i < gemm_size.num_inputs; ++i) {
        const double expected = harness.values.at(row, i) * harness.norm_weight.at(0, i) /
                                std::sqrt(sum_of_squares / gemm_size.num_inputs + kEpsilon);
        ASSERT_NEAR(norm_output.at(row, i), expected,
                    1.01 * kBf16Error * std::abs(expected) + int16_error);
      }
    }
  }
}

TEST_P(LinearTest, ConcatenatedLinearAndLinearAddMatchReference) {
  for (const GemmSize gemm_size : kGemmSizes) {
    LinearHarness harness(GetParam(), gemm_size);
    DeviceHarness& device = harness.device;
    const HostMatrix first_weights =
        HostMatrix::MakeRandom(gemm_size.num_outputs, gemm_size.num_inputs, 3);
    const HostMatrix second_weights = HostMatrix::MakeRandom(13, gemm_size.num_inputs, 4);
    const HostMatrix residual =
        HostMatrix::MakeRandom(gemm_size.num_rows, gemm_size.num_outputs, 5);
    const Matrix concatenated_weights =
        device.device()
            .LoadMatrix(std::array{first_weights.view(), second_weights.view()},
                        MatrixKind::kLinear)
            .value();
    const Matrix device_first_weights = device.LoadMatrix(first_weights);
    const Matrix residual_table = device.LoadMatrix(residual);
    const Fp32Tensor linear_output = device.AllocateFp32Tensor(gemm_size.num_outputs + 13);
    const Fp32Tensor sum = device.AllocateFp32Tensor(gemm_size.num_outputs);

    const HostMatrix lhs = harness.RunStep([&](StepContext& step, GemmInput input) {
      device->ApplyLinear(step, input, concatenated_weights, linear_output.Slice(input.num_rows));
      device->EmbedTokens(step, residual_table, 0, /*scale=*/1, sum.Slice(input.num_rows));
      device->ApplyLinearAdd(step, input, device_first_weights, sum.Slice(input.num_rows));
    });
    const HostMatrix actual_linear = device.ReadTensor(linear_output.Slice(gemm_size.num_rows));
    const HostMatrix actual_sum = device.ReadTensor(sum.Slice(gemm_size.num_rows));
    for (int row = 0; row < gemm_size.num_rows; ++row) {
      for (int i = 0; i < gemm_size.num_outputs; ++i) {
        const ReferenceDot dot = ComputeReferenceDot(lhs, row, first_weights, i);
        ASSERT_NEAR(actual_linear.at(row, i), dot.value, dot.max_error);
        ASSERT_NEAR(actual_sum.at(row, i), residual.at(row, i) + dot.value,
                    dot.max_error + 2 * kFloatError);
      }
      for (int i = 0; i < 13; ++i) {
        const ReferenceDot dot = ComputeReferenceDot(lhs, row, second_weights, i);
        ASSERT_NEAR(actual_linear.at(row, gemm_size.num_outputs + i), dot.value, dot.max_error);
      }
    }
  }
}

LABELED_TEST_P(LinearTest, SwiGluMatchesReferenceForLargeGateValues, kComputeSanitizerLabel) {
  for (const GemmSize gemm_size : kGemmSizes) {
    LinearHarness harness(GetParam(), gemm_size);
    DeviceHarness& device = harness.device;
    const HostMatrix gate = HostMatrix::MakeRandom(gemm_size.num_outputs, gemm_size.num_inputs, 3,
                                                   gemm_size.num_rows % 2 ? 1 : 64);
    const HostMatrix up = HostMatrix::MakeRandom(gemm_size.num_outputs, gemm_size.num_inputs, 4);
    const Matrix gate_up =
        device.device().LoadMatrix(std::array{gate.view(), up.view()}, MatrixKind::kGated).value();
    const Matrix identity = device.LoadMatrix(HostMatrix::MakeIdentity(gemm_size.num_outputs));
    const bool has_bias = gemm_size.num_rows % 3 != 0;
    const HostMatrix gate_bias = HostMatrix::MakeRandom(1, gemm_size.num_outputs, 5);
    const HostMatrix up_bias = HostMatrix::MakeRandom(1, gemm_size.num_outputs, 6);
    const GatedBias bias = has_bias
                               ? GatedBias{device.LoadVector(gate_bias), device.LoadVector(up_bias)}
                               : GatedBias{};
    const GemmInput swiglu_output = device.AllocateGemmInput(gemm_size.num_outputs);
    const Fp32Tensor output = device.AllocateFp32Tensor(gemm_size.num_outputs);

    const HostMatrix lhs = harness.RunStep([&](StepContext& step, GemmInput input) {
      device->ApplyLinearSwiGlu(step, input, gate_up, bias, swiglu_output.Slice(input.num_rows));
      device->ApplyLinear(step, swiglu_output.Slice(input.num_rows), identity,
                          output.Slice(input.num_rows));
    });
    const HostMatrix actual = device.ReadTensor(output.Slice(gemm_size.num_rows));
    for (int row = 0; row < gemm_size.num_rows; ++row) {
      const double int16_error = GetInt16ErrorBound(GetParam(), actual, row);
      for (int i = 0; i < gemm_size.num_outputs; ++i) {
        ReferenceDot gate_dot = ComputeReferenceDot(lhs, row, gate, i);
        ReferenceDot up_dot = ComputeReferenceDot(lhs, row, up, i);
        if (GetParam().rounds_to_bf16) {
          for (ReferenceDot* dot : {&gate_dot, &up_dot}) {
            dot->max_error += 1.01 * kBf16Error * std::abs(dot->value);
          }
        }
        if (has_bias) {
          gate_dot.value += gate_bias.at(0, i);
          up_dot.value += up_bias.at(0, i);
        }
        const double silu = gate_dot.value / (1 + std::exp(-gate_dot.value));
        // The slope of silu is at most 1.1.
        const double max_error = 1.1 * gate_dot.max_error * std::abs(up_dot.value) +
                                 up_dot.max_error * std::abs(silu) +
                                 1.01 * kBf16Error * std::abs(silu * up_dot.value);
        ASSERT_NEAR(actual.at(row, i), silu * up_dot.value, max_error + int16_error);
      }
    }
  }
}

TEST_P(LinearTest, Int8WeightsMatchPerChannelQuantizedReference) {
  std::vector<GemmSize> gemm_sizes(kGemmSizes.begin(), kGemmSizes.end());
  gemm_sizes.push_back({65, 8, 16390});  // The CUDA back end splits this many outputs into slices.
  for (const GemmSize gemm_size : gemm_sizes) {
    DeviceHarness device(GetParam(), MakeTestShape(), DType::kInt8);
    // Values of +1 and -1 are unchanged by both int8 quantization and RMSNorm.
    HostMatrix signs = HostMatrix::MakeRandom(gemm_size.num_rows, gemm_size.num_inputs, 1);
    for (float& value : signs.values) value = std::copysign(1.0F, value);
    HostMatrix weights = HostMatrix::MakeRandom(std::max(gemm_size.num_outputs, gemm_size.num_rows),
                                                gemm_size.num_inputs, 2);
    const Matrix table = device.LoadMatrix(signs);
    const HostMatrix ones = {1, gemm_size.num_inputs, std::vector<float>(gemm_size.num_inputs, 1)};
    const Vector norm_weight = device.LoadVector(ones);
    HostMatrix dequantized_weights = weights;
    for (int row = 0; row < weights.num_rows; ++row) {
      // A power-of-two scale makes the dequantized weight exactly representable in bf16.
      const float scale = 1.0F / (GetParam().rounds_to_bf16 ? 1 << row % 5 : 1 + row % 5);
      for (int i = 0; i < gemm_size.num_inputs; ++i) {
        const float quantized_weight =
            i == row % gemm_size.num_inputs ? -127 : std::round(weights.at(row, i) * 126);
        dequantized_weights.at(row, i) = quantized_weight * scale;
        weights.at(row, i) =
            (quantized_weight == -127
                 ? quantized_weight
                 : quantized_weight + (i % 3 - 1) * (GetParam().rounds_to_bf16 ? 0.2F : 0.45F)) *
            scale;
      }
    }
    const Matrix device_weights = device.LoadMatrix(weights);
    const Fp32Tensor token_embeddings = device.AllocateFp32Tensor(gemm_size.num_inputs);
    const GemmInput operands = device.AllocateGemmInput(gemm_size.num_inputs);
    const Fp32Tensor output = device.AllocateFp32Tensor(weights.num_rows);
    device.RunStep(MakeSequentialBatch(gemm_size.num_rows, 16), [&](StepContext& step) {
      device->EmbedTokens(step, table, 0, /*scale=*/1, token_embeddings.Slice(step.num_tokens));
      device->ApplyRmsNorm(step, token_embeddings.Slice(step.num_tokens), norm_weight, 0,
                           operands.Slice(step.num_tokens));
      device->ApplyLinear(step, operands.Slice(step.num_tokens), device_weights,
                          output.Slice(step.num_tokens));
    });
    const HostMatrix actual = device.ReadTensor(output.Slice(gemm_size.num_rows));
    for (int row = 0; row < gemm_size.num_rows; ++row) {
      for (int i = 0; i < weights.num_rows; ++i) {
        const ReferenceDot dot = ComputeReferenceDot(signs, row, dequantized_weights, i);
        ASSERT_NEAR(actual.at(row, i), dot.value, dot.max_error);
      }
    }
  }
}

// Constant vectors have the largest dot product for their L2 norms. The weights span a factor of
// two, so for any power-of-two scale some accumulators come close to integer overflow.
TEST_P(LinearTest, MaximalDotProductsAndOutliersMatchReference) {
  constexpr int kNumInputs = 1024;
  HostMatrix weights = {128, kNumInputs};
  for (int row = 0; row < weights.num_rows; ++row) {
    weights.values.insert(weights.values.end(), kNumInputs, row % 2 == 0 ? 128 + row : -128 - row);
  }
  weights.at(1, 0) = 0;
  for (const DType dtype : {DType::kBf16, DType::kInt8}) {
    for (const auto& [first_value, other_values] :
         {std::pair{1, 1}, {180, 180}, {181, 181}, {4096, 1}}) {
      HostMatrix inputs = {1, kNumInputs, std::vector<float>(kNumInputs, other_values)};
      inputs.at(0, 0) = first_value;
      const HostMatrix actual = RunSingleRowGemm(GetParam(), dtype, inputs, weights);
      for (int i = 0; i < weights.num_rows; ++i) {
        const ReferenceDot dot = ComputeReferenceDot(inputs, 0, weights, i);
        ASSERT_NEAR(actual.at(0, i), dot.value, dot.max_error)
            << "first_value " << first_value << ", output " << i;
      }
    }
  }
}

// As in real models, the activations have outliers hundreds of times larger than the other values,
// and their scale varies widely.
TEST_P(LinearTest, GemmIsAtLeastAsAccurateAsWithBf16Activations) {
  constexpr int kNumInputs = 4096;
  uint64_t counter = 0;
  const auto sample_laplace = [&](float scale) {
    const float magnitude = -scale * std::log1p(-ToUniformFloat(Mix64(counter++)));
    return Mix64(counter++) % 2 == 0 ? magnitude : -magnitude;
  };
  HostMatrix weights = {64, kNumInputs};
  for (int i = 0; i < weights.num_rows * kNumInputs; ++i) {
    weights.values.push_back(FromBf16(ToBf16(sample_laplace(0.02F))));
  }
  for (const auto& [scale, outlier_factor] :
       {std::pair{1.0F, 1}, {1e-9F, 1}, {1e9F, 1}, {1.0F, 300}}) {
    HostMatrix inputs = {1, kNumInputs};
    for (int i = 0; i < kNumInputs; ++i) {
      inputs.values.push_back(sample_laplace(i % 1000 == 0 ? scale * outlier_factor : scale));
    }
    HostMatrix rounded_inputs = inputs;
    for (float& value : rounded_inputs.values) value = FromBf16(ToBf16(value));
    const HostMatrix actual = RunSingleRowGemm(GetParam(), DType::kBf16, inputs, weights);
    double squared_error = 0;
    double bf16_squared_error = 0;
    for (int i = 0; i < weights.num_rows; ++i) {
      const double exact_dot = ComputeReferenceDot(inputs, 0, weights, i).value;
      squared_error += std::pow(actual.at(0, i) - exact_dot, 2);
      bf16_squared_error +=
          std::pow(ComputeReferenceDot(rounded_inputs, 0, weights, i).value - exact_dot, 2);
    }
    EXPECT_LT(std::sqrt(squared_error / bf16_squared_error),
              GetParam().uses_int16_gemm && outlier_factor == 1 ? 0.3 : 1.05)
        << "scale " << scale << ", outlier_factor " << outlier_factor;
  }
}

LABELED_TEST_P(LinearTest, RmsNormSamplesGathersSampledTokens, kComputeSanitizerLabel) {
  DeviceHarness device(GetParam(), MakeTestShape());
  const Matrix table = device.LoadMatrix(HostMatrix::MakeRandom(9, 64, 1));
  const Matrix identity = device.LoadMatrix(HostMatrix::MakeIdentity(64));
  const Vector norm_weight = device.LoadVector(HostMatrix::MakeRandom(1, 64, 2));
  const Fp32Tensor input = device.AllocateFp32Tensor(64);
  const GemmInput norm_output = device.AllocateGemmInput(64);
  const Fp32Tensor all_rows = device.AllocateFp32Tensor(64);
  const Fp32Tensor gathered_rows = device.AllocateFp32Tensor(64);
  Batch batch = MakeSequentialBatch(9, 16);
  batch.samples = {{.token_index = 1}, {.token_index = 8}, {.token_index = 3}, {.token_index = 3}};
  device.RunStep(
      batch,
      [&](StepContext& step) {
        device->EmbedTokens(step, table, 0, /*scale=*/1, input.Slice(step.num_tokens));
        device->ApplyRmsNorm(step, input.Slice(step.num_tokens), norm_weight, kEpsilon,
                             norm_output.Slice(step.num_tokens));
        device->ApplyLinear(step, norm_output.Slice(step.num_tokens), identity,
                            all_rows.Slice(step.num_tokens));
        device->GatherRows(step, input.Slice(step.num_tokens));
      },
      [&](StepContext& step) {
        device->ApplyRmsNormToSamples(step, input, 1, norm_weight, kEpsilon, norm_output.Slice(3));
        device->ApplyLinear(step, norm_output.Slice(3), identity, gathered_rows.Slice(3));
      });

  const HostMatrix expected = device.ReadTensor(all_rows.Slice(9));
  const HostMatrix actual = device.ReadTensor(gathered_rows.Slice(3));
  for (int row = 0; row < 3; ++row) {
    for (int i = 0; i < 64; ++i) {
      ASSERT_EQ(actual.at(row, i), expected.at(batch.samples[1 + row].token_index, i));
    }
  }
}

TEST_ON_EVERY_DEVICE(LinearTest);

}  // namespace
}  // namespace caravan
