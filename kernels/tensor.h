#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

// Handles to a device's memory. A handle is valid for the lifetime of its device.

namespace caravan {

// Row-major activations, with a row for each token.
template <typename Element>
struct Tensor {
  constexpr Tensor Slice(int num_slice_rows) const {
    return {data, num_slice_rows, num_columns, stride};
  }
  constexpr Element* GetRow(size_t row) const { return data + row * stride; }

  template <typename TargetElement>
  constexpr Tensor<TargetElement> Cast() const {
    return {static_cast<TargetElement*>(data), num_rows, num_columns, stride};
  }

  Element* data;
  int num_rows;
  int num_columns;
  int stride;  // In elements.
};

using Fp32Tensor = Tensor<float>;

// The activations of a GEMM, in the type that the device multiplies fastest.
using GemmInput = Tensor<void>;

// How a Matrix is quantized; see QuantizedMatrix. Each device defines the layout of the arrays.
struct WeightFormat {
  DType dtype = DType::kBf16;
  float* scales = nullptr;           // One for each output and group. Null for kBf16.
  uint8_t* zero_points = nullptr;    // Null if they are implied, or stored with the weights.
  int32_t* input_indices = nullptr;  // Null if the stored inputs are in order.
  int num_stored_inputs = 0;         // Includes padding.
  int group_size = 0;                // In stored inputs.
  bool uses_8bit_activations = false;
};

// A weight matrix, in the device's own layout.
struct Matrix {
  void* data;
  int num_outputs;
  int num_inputs;
  WeightFormat format;
};

struct Vector {
  const float* data;
};

// The biases of a gated matrix's two projections. Both pointers are null if there are none.
struct GatedBias {
  Vector gate{};
  Vector up{};
  // On a GPU, each row of the input may have its own biases, this many elements apart.
  int row_stride = 0;
};

// The operation applied to a GEMM's result, as in Ops::ApplyLinear, ApplyLinearAdd and
// ApplyLinearSwiGlu.
enum class Epilogue { kStore, kAdd, kSwiGlu };

}  // namespace caravan
