#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/files.h"
#include "cli/batch/input_file.h"

namespace caravan {

// A result line starts with this prefix, followed by its id.
inline constexpr char kBatchResultLinePrefix[] = R"({"id":")";

// The output of `caravan batch`. Results are appended in input order, so after any interruption the
// file is a prefix of the complete output, and no other state is needed to resume.
class BatchOutputFile {
 public:
  // Creates or locks `path`, verifies that its lines are the results of the first lines of `input`,
  // advances `input` past those lines, and removes an incomplete last line. On any error an
  // existing file is unchanged. A pipe or a device is only written to.
  static absl::StatusOr<BatchOutputFile> OpenAndResume(const std::filesystem::path& path,
                                                       BatchInputFile& input);

  // `line` includes its newline. After an error, no part of `line` remains in a regular file.
  absl::Status AppendResult(absl::string_view line, bool is_error);

  // Reports a write error that the file system has deferred.
  absl::Status Sync();

  const std::filesystem::path& path() const { return file_.path(); }

  // Both counts include the results of earlier runs.
  int64_t result_count() const { return result_count_; }
  int64_t error_count() const { return error_count_; }

 private:
  explicit BatchOutputFile(File file);

  absl::Status ResumeResults(BatchInputFile& input);

  File file_;
  std::optional<int64_t> size_bytes_;  // Unset unless `file_` is a regular file.
  int64_t result_count_ = 0;
  int64_t error_count_ = 0;
};

}  // namespace caravan
