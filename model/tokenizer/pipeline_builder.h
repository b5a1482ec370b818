#pragma once

#include "absl/status/statusor.h"
#include "model/tokenizer/pipeline.h"
#include "model/tokenizer/tokenizer_files.h"

namespace caravan::tokenizer {

// Parses tokenizer.json and applies the other files to it. Errors start with the name of a file.
absl::StatusOr<Pipeline> BuildPipeline(const TokenizerFiles& files);

}  // namespace caravan::tokenizer
