#pragma once

#include <vector>

#include "base/dtype.h"

namespace caravan {

// Returns all elements of `tensor` as fp32, in row-major order.
inline std::vector<float> ReadTensorValues(const TensorView& tensor) {
  std::vector<float> values(tensor.num_rows * tensor.num_columns);
  for (int row = 0; row < tensor.num_rows; ++row) {
    tensor.ReadRow(row, &values[row * tensor.num_columns]);
  }
  return values;
}

}  // namespace caravan
