#include "kernels/quantization/quantizer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/numbers.h"
#include "tests/kernels/device_harness.h"

namespace caravan {
namespace {

HostMatrix MakeGaussianMatrix(int num_rows, int num_columns) {
  HostMatrix matrix = {num_rows, num_columns};
  for (uint64_t i = 0; i < static_cast<uint64_t>(num_rows) * num_columns; ++i) {
    const float radius = std::sqrt(-2 * std::log1p(-ToUniformFloat(Mix64(2 * i))));
    matrix.values.push_back(radius *
                            std::cos(2 * std::numbers::pi * ToUniformFloat(Mix64(2 * i + 1))));
  }
  return matrix;
}

HostMatrix QuantizeAndDequantize(const HostMatrix& weights, DType dtype,
                                 std::span<const float> input_magnitudes = {}) {
  ThreadPool thread_pool(2);
  const TensorView view = weights.view();
  const std::array parts = {view.SliceRows(0, 1), view.SliceRows(1, weights.num_rows - 1)};
  const QuantizedMatrix matrix = QuantizeMatrix(thread_pool, parts, dtype, input_magnitudes);
  HostMatrix result = weights;
  for (int row = 0; row < weights.num_rows; ++row) matrix.DequantizeRow(row, &result.at(row, 0));
  return result;
}

// Over every `column_period`-th column.
double ComputeRmsError(const HostMatrix& actual, const HostMatrix& expected,
                       int column_period = 1) {
  double squared_error = 0;
  for (size_t i = 0; i < actual.values.size(); i += column_period) {
    squared_error += std::pow(actual.values[i] - expected.values[i], 2);
  }
  return std::sqrt(squared_error * column_period / actual.values.size());
}

TEST(QuantizerTest, EachTypeHasItsExpectedErrorAtAnyWidth) {
  // Scaling each 32 Gaussian weights by their largest magnitude gives 0.086 in 4 bits. Three
  // mantissa bits give 0.026.
  for (const auto& [dtype, max_error] :
       {std::pair{DType::kInt4, 0.081}, {DType::kInt8, 0.009}, {DType::kFp8, 0.028}}) {
    for (const int num_columns : {8, 200, 576, 1024}) {
      const HostMatrix weights = MakeGaussianMatrix(16384 / num_columns, num_columns);
      EXPECT_LT(ComputeRmsError(QuantizeAndDequantize(weights, dtype), weights), max_error)
          << GetDTypeName(dtype) << ", " << num_columns << " columns";
    }
  }
}

TEST(QuantizerTest, Int4FavoursInputsWithLargeMagnitudes) {
  constexpr int kColumnPeriod = 32;
  const HostMatrix weights = MakeGaussianMatrix(64, 512);
  std::vector<float> input_magnitudes(weights.num_columns, 1);
  for (int i = 0; i < weights.num_columns; i += kColumnPeriod) input_magnitudes[i] = -30;
  const auto get_error = [&](std::span<const float> magnitudes) {
    return ComputeRmsError(QuantizeAndDequantize(weights, DType::kInt4, magnitudes), weights,
                           kColumnPeriod);
  };
  EXPECT_LT(get_error(input_magnitudes), 0.7 * get_error({}));
}

TEST(QuantizerTest, ZerosStayZeroAndNonFiniteWeightsBecomeNan) {
  for (const DType dtype : {DType::kInt4, DType::kInt8, DType::kFp8}) {
    HostMatrix weights = MakeGaussianMatrix(4, 64);
    std::fill_n(weights.values.begin(), 64 + 5, 0);
    weights.at(2, 7) = INFINITY;
    weights.at(3, 9) = NAN;
    const HostMatrix result = QuantizeAndDequantize(weights, dtype);
    EXPECT_THAT(std::span(result.values).first(64 + 5), testing::Each(0));
    EXPECT_TRUE(std::isnan(result.at(2, 7)));
    EXPECT_TRUE(std::isnan(result.at(3, 9)));
  }
}

TEST(Fp8Test, RoundsToNearestEvenAndSaturates) {
  EXPECT_EQ(FromFp8(Fp8{0x01}), 0x1p-9F);
  EXPECT_EQ(FromFp8(Fp8{0xb8}), -1);
  EXPECT_EQ(FromFp8(Fp8{0x7e}), kMaxFp8);
  EXPECT_EQ(ToFp8(-1e9F), Fp8{0xfe});
  for (uint8_t code = 0; code < 0x7e; ++code) {
    const auto next_code = static_cast<Fp8>(code + 1);
    const float midpoint = (FromFp8(Fp8{code}) + FromFp8(next_code)) / 2;
    EXPECT_EQ(ToFp8(std::nextafter(midpoint, 0.0F)), Fp8{code});
    EXPECT_EQ(ToFp8(midpoint), code % 2 == 0 ? Fp8{code} : next_code);
    EXPECT_EQ(ToFp8(std::nextafter(midpoint, kMaxFp8)), next_code);
  }
}

}  // namespace
}  // namespace caravan
