#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace caravan {
namespace {

// Returns OK if `error_number` is 0.
absl::Status MakeFileStatus(int error_number, absl::string_view operation,
                            const std::filesystem::path& path) {
  return absl::ErrnoToStatus(error_number, absl::StrCat("cannot ", operation, " ", path.string()));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string contents;
  std::array<char, 1 << 16> buffer;
  while (file) {
    file.read(buffer.data(), buffer.size());
    contents.append(buffer.data(), file.gcount());
  }
  if (!file.eof()) return MakeFileStatus(errno, "read", path);
  RETURN_IF_ERROR(CheckNotLfsPointer(path, contents));
  return contents;
}

absl::Status WriteFile(const std::filesystem::path& path, absl::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  file.write(contents.data(), std::ssize(contents));
  file.close();
  if (!file) return MakeFileStatus(errno, "write", path);
  return absl::OkStatus();
}

absl::Status CheckNotLfsPointer(const std::filesystem::path& path, absl::string_view contents) {
  constexpr size_t kMaxPointerBytes = 1024;  // From the Git LFS specification.
  if (contents.size() > kMaxPointerBytes ||
      !absl::StartsWith(contents, "version https://git-lfs.github.com/spec/")) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "%s is a Git LFS pointer, not the file's contents; run `git lfs install` and `git lfs pull` "
      "in its repository",
      path.string());
}

bool PathExists(const std::filesystem::path& path) {
  std::error_code ignored_error;
  return std::filesystem::exists(path, ignored_error);
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::filesystem::path& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  RETURN_IF_ERROR(MakeFileStatus(error.value(), "read", directory));
  std::ranges::sort(names);
  return names;
}

absl::Status CreateDirectories(const std::filesystem::path& directory) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  return MakeFileStatus(error.value(), "create", directory);
}

absl::Status RenameFile(const std::filesystem::path& source,
                        const std::filesystem::path& destination) {
  std::error_code error;
  std::filesystem::rename(source, destination, error);
  return MakeFileStatus(error.value(), absl::StrCat("rename ", source.string(), " to"),
                        destination);
}

absl::StatusOr<File> File::Open(const std::filesystem::path& path, int flags, int mode) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, mode);
  if (descriptor < 0) return MakeFileStatus(errno, "open", path);
  return File(path, descriptor);
}

File::File(std::filesystem::path path, int descriptor)
    : path_(std::move(path)), descriptor_(descriptor) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<int64_t> File::GetSizeBytes() const {
  struct stat metadata{};
  if (fstat(descriptor_, &metadata) != 0) return MakeFileStatus(errno, "stat", path_);
  if (!S_ISREG(metadata.st_mode)) {
    return InvalidArgument("%s is not a regular file", path_.string());
  }
  return metadata.st_size;
}

absl::StatusOr<absl::Time> File::GetModificationTime() const {
  struct stat metadata{};
  if (fstat(descriptor_, &metadata) != 0) return MakeFileStatus(errno, "stat", path_);
  return absl::TimeFromTimespec(metadata.st_mtim);
}

absl::StatusOr<absl::string_view> File::Read(std::span<char> buffer) {
  size_t offset = 0;
  while (offset < buffer.size()) {
    const ssize_t num_read_bytes =
        TEMP_FAILURE_RETRY(read(descriptor_, buffer.data() + offset, buffer.size() - offset));
    if (num_read_bytes < 0) return MakeFileStatus(errno, "read", path_);
    if (num_read_bytes == 0) break;
    offset += num_read_bytes;
  }
  return absl::string_view(buffer.data(), offset);
}

absl::Status File::Write(absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t num_written_bytes =
        TEMP_FAILURE_RETRY(write(descriptor_, bytes.data(), bytes.size()));
    if (num_written_bytes < 0) return MakeFileStatus(errno, "write", path_);
    bytes.remove_prefix(num_written_bytes);
  }
  return absl::OkStatus();
}

absl::Status File::Truncate(int64_t size_bytes) {
  if (ftruncate(descriptor_, size_bytes) != 0) return MakeFileStatus(errno, "truncate", path_);
  return absl::OkStatus();
}

absl::Status File::Sync() {
  if (fsync(descriptor_) != 0) return MakeFileStatus(errno, "sync", path_);
  return absl::OkStatus();
}

absl::Status File::Lock() {
  if (TEMP_FAILURE_RETRY(flock(descriptor_, LOCK_EX)) != 0) {
    return MakeFileStatus(errno, "lock", path_);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> File::TryLock() {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  return MakeFileStatus(errno, "lock", path_);
}

}  // namespace caravan
