#pragma once

#include "kernels/tensor.h"

// The input and the result of an FP8 GEMM.

namespace caravan::cuda {

// An activation is its code times the scale of its row.
struct Fp8Tensor {
  Tensor<Fp8> codes{};  // Zeros pad a row to its stride.
  float* scales = nullptr;
};

// A GEMM's result in bf16. Unless the scales are null, each value is yet to be multiplied by the
// scales of its row and of its column.
struct GemmProduct {
  Tensor<Bf16> values;
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;
};

}  // namespace caravan::cuda
