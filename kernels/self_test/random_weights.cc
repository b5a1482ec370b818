#include "kernels/self_test/random_weights.h"

#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "base/numbers.h"

namespace caravan {
namespace {

// Sets the row's codes, zero points, multipliers and scales.
void RandomizeQuantizedRow(uint64_t counter, int row, QuantizedMatrix& matrix) {
  const auto get_random_bits = [&] { return Mix64(counter++); };
  const auto get_row = [&](auto& values) {
    const size_t row_length = values.size() / matrix.num_rows;
    return std::span(values).subspan(row * row_length, row_length);
  };
  const int num_codes = 1 << GetDTypeBits(matrix.dtype);
  for (uint8_t& code : get_row(matrix.codes)) {
    code = matrix.dtype == DType::kFp8
               ? std::to_underlying(ToFp8((2 * ToUniformFloat(get_random_bits()) - 1) * kMaxFp8))
               : get_random_bits() % num_codes;
  }
  for (uint8_t& zero_point : get_row(matrix.zero_points)) {
    zero_point = num_codes / 2 + (get_random_bits() % 4 - 2) * (num_codes / 16);
  }
  for (uint8_t& multiplier : get_row(matrix.multipliers)) multiplier = 1 + get_random_bits() % 16;
  for (float& scale : get_row(matrix.scales)) scale = 1 + ToUniformFloat(get_random_bits());

  std::vector<float> weights(matrix.num_inputs);
  matrix.DequantizeRow(row, weights.data());
  const double norm =
      std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0));
  for (float& scale : get_row(matrix.scales)) scale /= norm;
}

}  // namespace

RandomTensor::RandomTensor(uint64_t seed, int num_rows, int num_columns, float mean,
                           float standard_deviation)
    : num_rows_(num_rows), num_columns_(num_columns), values_(num_rows * num_columns) {
  uint64_t counter = seed;
  for (Bf16& value : values_) {
    value = ToBf16(mean + (ToUniformFloat(Mix64(counter++)) - 0.5F) * std::sqrt(12.0F) *
                              standard_deviation);
  }
}

TensorView RandomTensor::view() const {
  return {DType::kBf16, num_rows_, num_columns_, std::as_bytes(std::span(values_)).data()};
}

RandomTensor MakeRandomBf16Matrix(const RandomMatrixConfig& config) {
  return RandomTensor(Mix64(config.seed) + config.first_output * config.num_inputs,
                      config.num_outputs, config.num_inputs, 0, 1 / std::sqrt(config.num_inputs));
}

QuantizedMatrix MakeRandomQuantizedMatrix(const RandomMatrixConfig& config) {
  QuantizedMatrix matrix = QuantizedMatrix::Allocate(config.dtype, config.num_outputs,
                                                     config.num_inputs, config.group_size);
  matrix.allows_8bit_activations = config.allows_8bit_activations;
  if (config.reverses_inputs) {
    matrix.input_indices.resize(matrix.num_columns);
    std::iota(matrix.input_indices.rbegin(), matrix.input_indices.rend(), 0);
  }
  for (int row = 0; row < matrix.num_rows; ++row) {
    RandomizeQuantizedRow(Mix64(Mix64(config.seed) + config.first_output + row), row, matrix);
  }
  return matrix;
}

}  // namespace caravan
