#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/bench/workload.h"

namespace caravan {

// Reads JSON Lines: one object per line, with "prompt" or "prompt_token_ids", and optionally
// "max_tokens". Any other key is an error. Null values and blank lines are ignored. Errors include
// the line number.
absl::StatusOr<std::vector<BenchmarkRequest>> ReadPromptsFile(const std::filesystem::path& path,
                                                              int default_max_tokens);

}  // namespace caravan
