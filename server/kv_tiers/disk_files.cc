#include "server/kv_tiers/disk_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr absl::string_view kBlockFileSuffix = ".kv";

std::string GetSubdirectoryPrefix() { return absl::StrCat("v", kBlockFileVersion, "-"); }

// Only names of this form are ever deleted, so the directory may contain other files.
bool IsDigestName(absl::string_view name, absl::string_view prefix, absl::string_view suffix) {
  return absl::ConsumePrefix(&name, prefix) && absl::ConsumeSuffix(&name, suffix) &&
         name.size() == kSha256HexLength &&
         name.find_first_not_of("0123456789abcdef") == absl::string_view::npos;
}

// Another user who could write a file could choose the outputs, and one who could read it would see
// a prompt. `type` is S_IFREG or S_IFDIR.
bool IsPrivateToUser(const struct stat& metadata, mode_t type) {
  return (metadata.st_mode & S_IFMT) == type && metadata.st_uid == geteuid() &&
         (metadata.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

std::optional<struct stat> StatPrivatePath(const std::filesystem::path& path, mode_t type) {
  struct stat metadata{};
  if (lstat(path.c_str(), &metadata) != 0 || !IsPrivateToUser(metadata, type)) return std::nullopt;
  return metadata;
}

absl::Status CreatePrivateDirectory(const std::filesystem::path& directory) {
  RETURN_IF_ERROR(CreateDirectories(directory.parent_path().parent_path()));
  for (const std::filesystem::path& path : {directory.parent_path(), directory}) {
    if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot create ", path.string()));
    }
  }
  if (StatPrivatePath(directory, S_IFDIR)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat(directory.string(), " must be a directory that this user owns, with mode 700"));
}

// O_NONBLOCK keeps a pipe from blocking the caller.
absl::StatusOr<File> OpenPrivateFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK));
  struct stat metadata{};
  if (fstat(file.descriptor(), &metadata) == 0 && IsPrivateToUser(metadata, S_IFREG)) return file;
  return absl::DataLossError(absl::StrCat(path.string(), " is not private to this user"));
}

}  // namespace

absl::StatusOr<DiskFiles> DiskFiles::Open(const std::filesystem::path& cache_directory,
                                          const BlockFileFormat& format) {
  DiskFiles files(std::filesystem::absolute(cache_directory) /
                      (GetSubdirectoryPrefix() + FormatDigest(format.fingerprint)),
                  format);
  RETURN_IF_ERROR(CreatePrivateDirectory(files.directory_));
  RETURN_IF_ERROR(files.FindForeignFiles());
  return files;
}

std::filesystem::path DiskFiles::GetBlockPath(const BlockDigest& digest) const {
  return directory_ / absl::StrCat(FormatDigest(digest), kBlockFileSuffix);
}

absl::StatusOr<std::vector<DiskFiles::StoredFile>> DiskFiles::ScanFiles() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(directory_));
  std::vector<StoredFile> files;
  std::vector<char> buffer(format_.max_header_bytes());
  for (const std::string& name : names) {
    if (!IsDigestName(name, "", kBlockFileSuffix)) continue;
    absl::StatusOr<StoredFile> file = ReadStoredFile(directory_ / name, buffer);
    if (file.ok()) {
      files.push_back(*std::move(file));
    } else {
      unlink((directory_ / name).c_str());
    }
  }
  return files;
}

absl::StatusOr<DiskFiles::StoredFile> DiskFiles::ReadStoredFile(const std::filesystem::path& path,
                                                                std::span<char> buffer) const {
  ASSIGN_OR_RETURN(File file, OpenPrivateFile(path));
  posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_RANDOM);  // Readahead would read the block.
  ASSIGN_OR_RETURN(const absl::string_view contents, file.Read(buffer));
  ASSIGN_OR_RETURN(BlockFileHeader header, DecodeBlockFileHeader(format_, contents));
  ASSIGN_OR_RETURN(const int64_t num_bytes, file.GetSizeBytes());
  if (num_bytes != header.header_bytes + format_.block_bytes ||
      path != GetBlockPath(header.identity.digest)) {
    return absl::DataLossError("the file's size or name does not match its header");
  }
  ASSIGN_OR_RETURN(const absl::Time modification_time, file.GetModificationTime());
  return StoredFile{std::move(header.identity), modification_time};
}

absl::StatusOr<absl::string_view> DiskFiles::ReadBlock(const BlockDigest& digest,
                                                       std::span<char> buffer) const {
  ASSIGN_OR_RETURN(File file, OpenPrivateFile(GetBlockPath(digest)));
  ASSIGN_OR_RETURN(const absl::string_view contents, file.Read(buffer));
  absl::StatusOr<absl::string_view> block = DecodeBlockFile(format_, digest, contents);
  RETURN_IF_ERROR(WithContext(file.path().string(), block.status()));
  return block;
}

absl::Status DiskFiles::WriteBlock(const BlockIdentity& identity, absl::string_view block) const {
  RETURN_IF_ERROR(CreatePrivateDirectory(directory_));  // The user may have deleted it.
  absl::StatusOr<File> file =
      File::Open(GetBlockPath(identity.digest), O_WRONLY | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  if (!file.ok()) return absl::IsAlreadyExists(file.status()) ? absl::OkStatus() : file.status();
  absl::Status status = file->Write(EncodeBlockFileHeader(format_, identity, block));
  if (status.ok()) status = file->Write(block);
  if (!status.ok()) DeleteBlock(identity.digest);
  return status;
}

void DiskFiles::RecordUse(const BlockDigest& digest) const {
  utimensat(AT_FDCWD, GetBlockPath(digest).c_str(), /*times=*/nullptr, AT_SYMLINK_NOFOLLOW);
}

void DiskFiles::DeleteBlock(const BlockDigest& digest) const {
  unlink(GetBlockPath(digest).c_str());
}

// Within a fingerprint, the newest files are deleted first, because they follow their parents.
absl::Status DiskFiles::FindForeignFiles() {
  const std::filesystem::path cache_directory = directory_.parent_path();
  ASSIGN_OR_RETURN(const std::vector<std::string> directory_names, ListDirectory(cache_directory));
  for (const std::string& directory_name : directory_names) {
    const std::filesystem::path directory = cache_directory / directory_name;
    if (directory == directory_ || !IsDigestName(directory_name, GetSubdirectoryPrefix(), ""))
      continue;
    const std::optional<struct stat> directory_metadata = StatPrivatePath(directory, S_IFDIR);
    if (!directory_metadata) continue;
    for (const std::string& name : ListDirectory(directory).value_or(std::vector<std::string>())) {
      const std::optional<struct stat> metadata = StatPrivatePath(directory / name, S_IFREG);
      if (!metadata || !IsDigestName(name, "", kBlockFileSuffix)) continue;
      foreign_files_.push_back({directory / name, metadata->st_size,
                                absl::TimeFromTimespec(directory_metadata->st_mtim),
                                absl::TimeFromTimespec(metadata->st_mtim)});
      foreign_bytes_ += metadata->st_size;
    }
  }
  std::ranges::sort(foreign_files_, {}, [](const ForeignFile& file) {
    return std::pair(absl::UnixEpoch() - file.directory_time, file.modification_time);
  });
  return absl::OkStatus();
}

void DiskFiles::TrimForeignFiles(int64_t max_bytes) {
  for (; foreign_bytes_ > max_bytes && !foreign_files_.empty(); foreign_files_.pop_back()) {
    const ForeignFile& file = foreign_files_.back();
    unlink(file.path.c_str());
    rmdir(file.path.parent_path().c_str());  // Fails unless that was the last file.
    foreign_bytes_ -= file.num_bytes;
  }
}

}  // namespace caravan
