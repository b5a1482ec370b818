#pragma once

#include <cmath>
#include <vector>

#include "kernels/quantization/quantized_matrix.h"
#include "tests/kernels/device_harness.h"

namespace caravan {

// One element of a quantized GEMM in double precision, and the sums that bound its rounding error.
struct ExactProduct {
  double value = 0;
  double sum_of_magnitudes = 0;
  double sum_of_squares = 0;
};

inline ExactProduct ComputeExactProduct(const HostMatrix& activations, int row,
                                        const QuantizedMatrix& weights, int output) {
  std::vector<float> dequantized_weights(weights.num_inputs);
  weights.DequantizeRow(output, dequantized_weights.data());
  ExactProduct product;
  for (int i = 0; i < weights.num_inputs; ++i) {
    const double term = static_cast<double>(activations.at(row, i)) * dequantized_weights[i];
    product.value += term;
    product.sum_of_magnitudes += std::abs(term);
    product.sum_of_squares += term * term;
  }
  return product;
}

}  // namespace caravan
