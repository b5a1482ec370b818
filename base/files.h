#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace caravan {

// Every error in this header includes the path. A missing file is NOT_FOUND.

// Reads to end of file, so `path` may also be a pipe or a file in /proc. A Git LFS pointer is
// INVALID_ARGUMENT.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);
absl::Status WriteFile(const std::filesystem::path& path, absl::string_view contents);

// Fails if `contents`, which were read from `path`, are a Git LFS pointer.
absl::Status CheckNotLfsPointer(const std::filesystem::path& path, absl::string_view contents);

// Follows symlinks. Returns false if stat(2) fails for any reason.
bool PathExists(const std::filesystem::path& path);

// Returns the names of the entries of `directory`, sorted.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::filesystem::path& directory);

// Also creates missing parents. Succeeds if `directory` already exists.
absl::Status CreateDirectories(const std::filesystem::path& directory);

// Atomically replaces `destination` if it exists.
absl::Status RenameFile(const std::filesystem::path& source,
                        const std::filesystem::path& destination);

// Owns a file descriptor.
class File {
 public:
  // `flags` and `mode` are passed to open(2), with O_CLOEXEC added.
  static absl::StatusOr<File> Open(const std::filesystem::path& path, int flags, int mode = 0666);
  File(File&& other) noexcept;
  ~File();

  // INVALID_ARGUMENT unless this is a regular file.
  absl::StatusOr<int64_t> GetSizeBytes() const;
  absl::StatusOr<absl::Time> GetModificationTime() const;
  // Reads until `buffer` is full or the file ends, and returns the part of `buffer` that it filled.
  absl::StatusOr<absl::string_view> Read(std::span<char> buffer);
  absl::Status Write(absl::string_view bytes);
  absl::Status Truncate(int64_t size_bytes);
  absl::Status Sync();

  // Blocks until it acquires an exclusive flock(2), which is released when the file is closed.
  absl::Status Lock();

  // Like Lock, but returns false instead of blocking.
  absl::StatusOr<bool> TryLock();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

 private:
  File(std::filesystem::path path, int descriptor);

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace caravan
