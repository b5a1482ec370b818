#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "kernels/quantization/quantized_matrix.h"

// Seeded random weights, which are the same on every machine.

namespace caravan {

// Uniform around `mean`, and exactly representable in bf16. Element i is a hash of `seed + i`.
class RandomTensor {
 public:
  RandomTensor(uint64_t seed, int num_rows, int num_columns, float mean, float standard_deviation);

  TensorView view() const;

 private:
  int num_rows_;
  int num_columns_;
  std::vector<Bf16> values_;
};

struct RandomMatrixConfig {
  uint64_t seed;
  int num_outputs;
  int num_inputs;  // A multiple of kSubgroupSize.
  DType dtype;
  int group_size = num_inputs;
  int first_output = 0;  // The matrix is these rows of a larger one.
  bool reverses_inputs = false;
  bool allows_8bit_activations = false;
};

// The outputs of both matrices have the variance of their inputs.
RandomTensor MakeRandomBf16Matrix(const RandomMatrixConfig& config);
QuantizedMatrix MakeRandomQuantizedMatrix(const RandomMatrixConfig& config);

}  // namespace caravan
