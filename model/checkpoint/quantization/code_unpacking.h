#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/shard.h"
#include "model/checkpoint/quantization/quantized_module.h"

namespace caravan {

// The nibble of an AWQ word that holds the output `index` of its eight.
constexpr int GetAwqNibbleIndex(int index) { return index / 2 + index % 2 * 4; }

// Converts signed integers or E4M3 values, one in each byte, to the codes of QuantizedMatrix.
// Returns false if one is a NaN or out of range.
[[nodiscard]] bool ConvertUnpackedCodes(DType dtype, const std::byte* input,
                                        std::span<uint8_t> output);

// Writes a rectangle of the module's codes as in QuantizedMatrix, with `stride` bytes for each row.
// Both offsets and the number of columns are multiples of 8, and `output` has a multiple of 8 rows.
// Returns false if a code is invalid.
[[nodiscard]] bool UnpackCodes(const QuantizedModule& module, Range rows, Range columns,
                               uint8_t* output, size_t stride);

}  // namespace caravan
