#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/quantization/quantization_config.h"

namespace caravan {

bool IsStoredQuantized(const Checkpoint& checkpoint, const std::string& module_name);

// Returns the scheme of a module that is stored quantized, or nullopt if its weights are
// floating-point or missing. Fails if it is stored quantized, but has no scheme in `config`.
absl::StatusOr<std::optional<QuantizationScheme>> FindModuleScheme(const Checkpoint& checkpoint,
                                                                   const QuantizationConfig& config,
                                                                   const std::string& module_name);

// The tensors of one quantized module. Everything but the values of the codes has been validated.
struct QuantizedModule {
  // Marks the module's tensors as used. `checkpoint` must outlive the result.
  static absl::StatusOr<QuantizedModule> Open(const Checkpoint& checkpoint, const std::string& name,
                                              const QuantizationScheme& scheme, int num_rows,
                                              int num_columns);

  // The index into `scales` and `zero_points`.
  size_t GetScaleIndex(int row, int group) const {
    return row / scheme.block_rows * scale_row_stride + group * scale_group_stride;
  }

  std::string name;
  QuantizationScheme scheme;
  int num_rows;
  int num_columns;
  const std::byte* codes = nullptr;    // See WeightPacking.
  std::vector<int32_t> group_indices;  // [num_columns]; unsorted with act-order.
  std::vector<float> scales;
  std::vector<uint8_t> zero_points;  // The code of a zero weight, as in QuantizedMatrix.
  size_t scale_row_stride = 0;
  size_t scale_group_stride = 0;
};

}  // namespace caravan
