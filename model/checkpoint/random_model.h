#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"

namespace caravan {

struct RandomModelOptions {
  std::string config_json;  // The contents of a supported config.json.
  DType dtype = DType::kBf16;
  int num_shards = 1;  // The number of safetensors files.
  uint64_t seed = 0;
};

// Returns the config.json for `shape_name`: "135M" (SmolLM2), "1.1B" (TinyLlama, with a context
// length of 8,192), "8B" (Llama 3.1) or "tiny" (for tests).
absl::StatusOr<std::string> GetShapeConfigJson(absl::string_view shape_name);

// Writes a checkpoint that both Caravan and transformers can load, and creates `output_directory`
// if necessary. Returns ALREADY_EXISTS if the directory contains any model file.
//
// The weights depend only on the dimensions and the seed. They are bitwise identical on every
// platform and for any shard count, and are rounded to `dtype` as the last step. The tokenizer
// comes from BuildSyntheticTokenizerJson, and its EOS token is added to the config's eos_token_id.
absl::Status WriteRandomModel(const RandomModelOptions& options,
                              const std::filesystem::path& output_directory);

}  // namespace caravan
