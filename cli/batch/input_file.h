#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cli/batch/line_reader.h"

namespace caravan {

// A result's id is "batch_req_SETTINGS_LINE". SETTINGS is a digest of the flags that affect the
// results, and LINE is a digest of an input line and its index. Equal ids therefore identify the
// same work in different runs.
struct BatchLine : FileLine {
  std::string result_id;
};

// The non-blank lines of the input of `caravan batch`. Each has exactly one line in the output.
class BatchInputFile {
 public:
  // Fails if the file is empty, or if its first line shows that it is not JSON Lines in UTF-8.
  static absl::StatusOr<BatchInputFile> Open(const std::filesystem::path& path,
                                             absl::string_view settings);

  // Returns nullopt at end of file.
  absl::StatusOr<std::optional<BatchLine>> ReadLine();

  const std::filesystem::path& path() const { return reader_.path(); }

  // Unset for a pipe.
  std::optional<int64_t> line_count() const { return line_count_; }

  // "batch_req_SETTINGS_".
  const std::string& result_id_prefix() const { return result_id_prefix_; }

 private:
  BatchInputFile(LineReader reader, FileLine first_line, std::optional<int64_t> line_count,
                 absl::string_view settings);

  LineReader reader_;
  std::optional<FileLine> first_line_;  // Until ReadLine returns it.
  const std::optional<int64_t> line_count_;
  const std::string result_id_prefix_;
  int64_t next_line_index_ = 0;
};

inline constexpr char kBatchResultIdPrefix[] = "batch_req_";

}  // namespace caravan
