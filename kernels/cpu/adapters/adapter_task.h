#pragma once

#include <cstddef>
#include <span>

#include "kernels/adapters.h"
#include "kernels/cpu/gemm/layout.h"
#include "kernels/tensor.h"

namespace caravan::cpu {

inline constexpr int kMaxAdapterTaskRows = 24;

static_assert(kAdapterRankMultiple % kMicroPanelColumns == 0 && kMaxAdapterRank <= kQuantGroupSize);

// A LowRankUpdate in the GEMM's 16-bit layout. Both matrices are padded to whole micro-panels.
struct PackedUpdate {
  int first_column;  // In a row of deltas.
  Matrix a;
  Matrix b;
  float scale;
};

// Computes a range of the columns of some rows' deltas, which the epilogue of the base matrix adds
// to its product. A column that no update covers is zero.
struct AdapterTask {
  GemmInput input;
  bool is_input_int16;        // If set, QuantizeToInt16 has converted `input`.
  std::span<const int> rows;  // Up to kMaxAdapterTaskRows.
  int first_row;              // Subtracted from each of `rows`.
  std::span<const PackedUpdate> updates;
  int first_column;  // Both are multiples of kMicroPanelColumns.
  int end_column;
  Fp32Tensor deltas;  // A row for each of `rows`.
};

// In floats, for one worker: the rows' inputs, and their products with `a` in two types.
constexpr size_t GetAdapterScratchSize(int num_inputs) {
  return size_t{kMaxAdapterTaskRows} *
         (GetActivationStride(num_inputs) + 2 * GetActivationStride(kMaxAdapterRank));
}

}  // namespace caravan::cpu
