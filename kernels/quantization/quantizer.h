#pragma once

#include <span>

#include "base/dtype.h"
#include "base/thread_pool.h"
#include "kernels/quantization/quantized_matrix.h"

namespace caravan {

// The group size of kInt4. kInt8 and kFp8 have one group per row.
inline constexpr int kInt4GroupSize = 256;

// Concatenates the rows of `parts`, each [outputs, inputs], and quantizes them to kInt4, kInt8 or
// kFp8. The result is the same on every machine. A group with a non-finite weight has a NaN scale.
//
// kInt4 minimizes the squared error, with each input's error multiplied by its element of
// `input_magnitudes` unless that is empty. Signs are ignored, so the weights of a preceding RMSNorm
// can serve as the magnitudes.
QuantizedMatrix QuantizeMatrix(ThreadPool& thread_pool, std::span<const TensorView> parts,
                               DType dtype, std::span<const float> input_magnitudes = {});

}  // namespace caravan
