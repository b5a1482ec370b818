#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/dtype.h"

namespace caravan {

class SafetensorsFile;
struct StoredTensor;

// The tensors in a model directory's memory-mapped safetensors files. Thread-safe.
//
// A tensor has its name in transformers' causal LM, such as "model.norm.weight", even if the file
// omits or repeats the "model." prefix.
class Checkpoint {
 public:
  static absl::StatusOr<std::unique_ptr<Checkpoint>> Open(
      const std::filesystem::path& model_directory);
  ~Checkpoint();

  std::vector<std::string> ListTensorNames() const;  // Sorted.

  // Neither marks the tensor as used. FindTensor returns null for a missing tensor.
  bool HasTensor(const std::string& name) const;
  const StoredTensor* FindTensor(const std::string& name) const;

  // Each marks the tensor as used. The view is valid for the lifetime of the checkpoint. F64 is
  // converted to fp32. A missing tensor is NOT_FOUND; a shape mismatch or an unsupported dtype is
  // INVALID_ARGUMENT.
  absl::StatusOr<TensorView> GetMatrix(const std::string& name, int num_rows,
                                       int num_columns) const;
  absl::StatusOr<TensorView> GetVector(const std::string& name, int num_elements) const;
  // `expected_shape` has up to two dimensions.
  absl::StatusOr<TensorView> GetTensor(const std::string& name,
                                       const std::vector<int>& expected_shape) const;
  // The unaligned data of a tensor whose dtype must be `dtype_name`: I8, I32, I64 or F8_E4M3.
  absl::StatusOr<const std::byte*> GetTensorBytes(const std::string& name,
                                                  absl::string_view dtype_name,
                                                  const std::vector<int>& expected_shape) const;

  // For a tensor that need not be read. Does nothing if it is missing.
  void MarkTensorUsed(const std::string& name) const;

  // Fails with a list of the unused tensors, except those that cannot affect the logits.
  absl::Status CheckAllTensorsUsed() const;

  // DATA_LOSS if a file was written or truncated after Open. Call after the last read of a view.
  absl::Status CheckFilesUnmodified() const;

  // Removes the mapped pages from the resident set. Views remain valid.
  void ReleasePages() const;

 private:
  struct TensorEntry;

  explicit Checkpoint(std::filesystem::path model_directory);

  absl::Status AddFile(const std::filesystem::path& path);
  absl::Status CheckShapeAndMarkUsed(const std::string& name,
                                     const std::vector<int>& expected_shape) const;
  absl::Status MakeMissingTensorError(const std::string& name) const;

  const std::filesystem::path model_directory_;
  std::vector<std::unique_ptr<SafetensorsFile>> files_;
  std::map<std::string, std::unique_ptr<TensorEntry>> tensors_;
};

}  // namespace caravan
