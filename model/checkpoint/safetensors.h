#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "base/mapped_file.h"

namespace caravan {

// Returns the name of `dtype` in a safetensors header, such as "BF16".
absl::string_view GetSafetensorsDTypeName(DType dtype);

struct StoredTensor {
  bool is_fp64() const { return dtype_name == "F64"; }

  std::string dtype_name;
  // Set for BF16, F16 and F32. For these dtypes, F64, F8_E4M3, I8, I32 and I64, `bytes.size()`
  // matches `shape`.
  std::optional<DType> dtype;
  std::vector<uint64_t> shape;
  absl::string_view bytes;
};

// A memory-mapped safetensors file: an 8-byte header size, a JSON header, then the contiguous
// tensor data.
class SafetensorsFile {
 public:
  using TensorMap = std::map<std::string, StoredTensor>;

  // Validates the entire header against the file size. Errors include `path`.
  static absl::StatusOr<std::unique_ptr<SafetensorsFile>> Open(const std::filesystem::path& path);

  // Parses the contents of a file. The tensors point into `contents`.
  static absl::StatusOr<TensorMap> ParseContents(absl::string_view contents);

  const TensorMap& tensors() const { return tensors_; }
  const MappedFile& mapped_file() const { return *file_; }

 private:
  SafetensorsFile(std::unique_ptr<MappedFile> file, TensorMap tensors);

  std::unique_ptr<MappedFile> file_;
  TensorMap tensors_;
};

// True if `path` is relative and has no ".." component, so that it cannot leave its directory.
bool IsContainedPath(absl::string_view path);

// Returns the distinct file names in the weight_map of a shard index. Each is a contained path.
absl::StatusOr<std::set<std::string>> ReadShardNames(const std::filesystem::path& index_path);

}  // namespace caravan
