#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "base/files.h"

namespace caravan {

// A read-only memory mapping of an entire regular file.
//
// The kernel raises SIGBUS for a page that cannot be read, because the file was truncated or its
// storage failed. The process then logs an error with the path and exits with status 1.
class MappedFile {
 public:
  static absl::StatusOr<std::unique_ptr<MappedFile>> Open(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  absl::string_view bytes() const { return bytes_; }
  const std::filesystem::path& path() const { return file_.path(); }

  // DATA_LOSS if the file was written or truncated after Open, so that reads of bytes() may have
  // mixed two versions. Renaming another file over the path does not affect the mapping.
  absl::Status CheckUnmodified() const;

  // Removes the mapping's pages from the resident set. A later read faults them in again.
  void ReleasePages() const;

 private:
  MappedFile(File file, absl::string_view bytes, absl::Time modification_time);

  const File file_;
  const absl::string_view bytes_;
  const absl::Time modification_time_;
};

}  // namespace caravan
