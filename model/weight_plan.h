#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"

namespace caravan {

// How a checkpoint's matrices are held on a device.
struct WeightPlan {
  // The embeddings and the LM head lose too much accuracy in 4 bits.
  DType GetVocabDType() const { return dtype == DType::kInt4 ? DType::kInt8 : dtype; }

  // The type of the layers' matrices. With `keeps_quantized_modules`, the most common quantized
  // one.
  DType dtype = DType::kBf16;
  // Whether the modules keep the checkpoint's types where a layout fits them. Otherwise they are
  // converted to `dtype`.
  bool keeps_quantized_modules = false;
  int64_t num_bytes = 0;    // Excludes scales and padding.
  std::string description;  // Such as "int4 weights (awq)".
};

// Whether Ops::EmbedTokens reads embeddings in `scheme`. Otherwise they are dequantized.
inline bool IsSupportedEmbeddingScheme(const QuantizationScheme& scheme) {
  return scheme.dtype != DType::kInt4 && scheme.is_symmetric && scheme.group_size == 0;
}

// An unset `requested_dtype` keeps the checkpoint's types. Fails if `requested_dtype` would round
// quantized weights again. Reads no tensor data.
absl::StatusOr<WeightPlan> PlanWeights(const ModelConfig& config, const Checkpoint& checkpoint,
                                       std::optional<DType> requested_dtype);

}  // namespace caravan
