#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace caravan {

// The files of a model: a local directory, or a hub snapshot that is downloaded on demand. A file
// name is relative to the directory.
class ModelFileSource {
 public:
  virtual ~ModelFileSource() = default;

  virtual std::filesystem::path GetDirectory() const = 0;

  // The subject of error messages.
  virtual std::string GetDisplayName() const = 0;

  // Returns whether the model has `file_name`. If it does, the file is now in the directory.
  virtual absl::StatusOr<bool> FetchFile(const std::string& file_name) = 0;

  // Returns the names of the model's top-level files.
  virtual absl::StatusOr<std::vector<std::string>> ListFiles() = 0;
};

// Fails if the model has a PEFT adapter or has no config.json.
absl::Status FetchModelConfig(ModelFileSource& source);

// Returns the safetensors files that transformers would load, in its order. The first of these that
// exists is used: the file that `transformers_weights` in config.json names, model.safetensors,
// model.safetensors.index.json, and the only variant, such as model.fp16.safetensors.
absl::StatusOr<std::vector<std::filesystem::path>> FetchWeightFiles(ModelFileSource& source);

// FetchWeightFiles for a local directory.
absl::StatusOr<std::vector<std::filesystem::path>> FindWeightFiles(
    const std::filesystem::path& model_directory);

// Fails unless the directory has config.json and safetensors weights, and no adapter. The error
// names the format that it has instead, and how to convert it.
absl::Status CheckModelDirectory(const std::filesystem::path& model_directory);

// Returns the error for a model that has `file_names`, but no config.json.
absl::Status MakeMissingConfigError(absl::string_view display_name,
                                    std::span<const std::string> file_names);

// If one of `file_names` is in a known unsupported format, returns "NAME, which is FORMAT; REMEDY".
std::optional<std::string> DescribeUnsupportedFormat(std::span<const std::string> file_names);

}  // namespace caravan
