#pragma once

#include "absl/status/statusor.h"
#include "model/checkpoint/config.h"

namespace caravan {

// Parses the quantization that a config.json declares, if any, for the modules of `config`.
absl::StatusOr<QuantizationConfig> ParseEmbeddedQuantizationConfig(absl::string_view config_json,
                                                                   const ModelConfig& config);

// Parses a file that older AutoGPTQ and AutoAWQ versions write beside config.json.
// `default_method` applies if it has no quant_method.
absl::StatusOr<QuantizationConfig> ParseQuantizationFile(absl::string_view file_json,
                                                         absl::string_view default_method,
                                                         const ModelConfig& config);

}  // namespace caravan
