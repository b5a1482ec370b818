#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "kernels/quantization/quantized_matrix.h"
#include "kernels/shard.h"
#include "model/checkpoint/quantization/quantized_module.h"

namespace caravan {

// Some outputs of a module. The offset is a multiple of 8.
struct QuantizedRows {
  const QuantizedModule* module;
  Range rows;
};

// Whether `parts` have one type, and either no act-order or the same groups.
bool CanShareMatrix(std::span<const QuantizedRows> parts);

// Concatenates `parts`, which satisfy CanShareMatrix, without rounding any weight. The matrix has
// the inputs in `columns`, whose offset and length are multiples of 8. Fails for an invalid code.
absl::StatusOr<QuantizedMatrix> DecodeMatrix(ThreadPool& thread_pool,
                                             std::span<const QuantizedRows> parts, Range columns);

}  // namespace caravan
