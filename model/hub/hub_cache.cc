#include "model/hub/hub_cache.h"

#include <fcntl.h>

#include <algorithm>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/spdlog.h"
#include "base/status.h"

namespace caravan {
namespace {

std::filesystem::path GetPartialPath(const std::filesystem::path& path) {
  return path.string() + ".incomplete";
}

// Replaces a dangling symlink. Returns false if the file system does not support symlinks.
bool CreateRelativeSymlink(const std::filesystem::path& target_path,
                           const std::filesystem::path& link_path) {
  std::error_code error;
  std::filesystem::remove(link_path, error);
  std::filesystem::create_symlink(
      target_path.lexically_normal().lexically_relative(link_path.lexically_normal().parent_path()),
      link_path, error);
  return !error || PathExists(link_path);
}

absl::Status CopyBlobAtomically(const std::filesystem::path& blob_path,
                                const std::filesystem::path& destination_path) {
  const std::filesystem::path partial_path = GetPartialPath(blob_path);
  std::error_code error;
  std::filesystem::copy_file(blob_path, partial_path,
                             std::filesystem::copy_options::overwrite_existing, error);
  RETURN_IF_ERROR(absl::ErrnoToStatus(error.value(), "cannot copy " + blob_path.string()));
  return RenameFile(partial_path, destination_path);
}

absl::Status DownloadBlob(const HubFileMetadata& file, const std::filesystem::path& blob_path,
                          HubClient& client) {
  RETURN_IF_ERROR(CreateDirectories(blob_path.parent_path()));
  const std::filesystem::path partial_path = GetPartialPath(blob_path);
  absl::Status status = client.DownloadFile(file, partial_path);
  if (status.ok()) status = RenameFile(partial_path, blob_path);
  // Without an effective lock, another process may have renamed the partial file first.
  if (absl::IsNotFound(status) && VerifyFileContents(file, blob_path).ok()) return absl::OkStatus();
  return status;
}

}  // namespace

bool IsValidRevision(absl::string_view revision) {
  const auto is_valid_character = [](char c) {
    return !absl::ascii_iscntrl(c) && !absl::StrContains(" ~^:?*[\\", c);
  };
  const auto is_valid_component = [](absl::string_view component) {
    return !component.empty() && component.front() != '.';
  };
  const std::vector<absl::string_view> components = absl::StrSplit(revision, '/');
  return std::ranges::all_of(revision, is_valid_character) &&
         std::ranges::all_of(components, is_valid_component);
}

HubCache::HubCache(HubCacheSettings settings, const std::string& repo_id)
    : settings_(std::move(settings)),
      repo_directory_(settings_.cache_directory /
                      ("models--" + absl::StrReplaceAll(repo_id, {{"/", "--"}}))) {}

std::filesystem::path HubCache::GetSnapshotDirectory(const std::string& commit) const {
  return repo_directory_ / "snapshots" / commit;
}

std::optional<std::string> HubCache::ReadRef(const std::string& revision) const {
  std::string commit = ReadFile(repo_directory_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  if (!IsCommitHash(commit)) return std::nullopt;
  return commit;
}

absl::Status HubCache::WriteRef(const std::string& revision, const std::string& commit) const {
  if (ReadRef(revision) == commit) return absl::OkStatus();
  ASSIGN_OR_RETURN(const File lock, AcquireLock("refs"));
  const std::filesystem::path ref_path = repo_directory_ / "refs" / revision;
  RETURN_IF_ERROR(CreateDirectories(ref_path.parent_path()));
  // huggingface_hub treats every file under refs/ as a ref.
  const std::filesystem::path partial_path = GetPartialPath(repo_directory_ / "ref");
  RETURN_IF_ERROR(WriteFile(partial_path, commit));
  return RenameFile(partial_path, ref_path);
}

CachedFileState HubCache::GetFileState(const std::string& commit,
                                       const std::string& file_name) const {
  const std::filesystem::path path = GetSnapshotDirectory(commit) / file_name;
  if (PathExists(path)) return CachedFileState::kCached;
  std::error_code ignored_error;
  if (std::filesystem::is_symlink(path, ignored_error)) return CachedFileState::kNotDownloaded;
  if (PathExists(GetMarkerPath(commit, file_name))) return CachedFileState::kAbsent;

  const Json tree = ReadJsonFile(repo_directory_ / "trees" / (commit + ".json")).value_or(Json());
  const Json& files = GetMemberOrNull(tree, "files");
  if (GetMemberOrNull(tree, "format_version") != 1 || !files.is_object()) {
    return CachedFileState::kUnknown;
  }
  return files.contains(file_name) ? CachedFileState::kNotDownloaded : CachedFileState::kAbsent;
}

absl::Status HubCache::MarkFileAbsent(const std::string& commit,
                                      const std::string& file_name) const {
  const std::filesystem::path marker_path = GetMarkerPath(commit, file_name);
  RETURN_IF_ERROR(CreateDirectories(marker_path.parent_path()));
  return WriteFile(marker_path, "");
}

absl::Status HubCache::AddFile(const HubFileMetadata& file, HubClient& client) const {
  const std::filesystem::path snapshot_path = GetSnapshotDirectory(file.commit) / file.name;
  if (PathExists(snapshot_path)) return absl::OkStatus();
  // The lock only prevents duplicate downloads, and some network file systems have no locks.
  const absl::StatusOr<File> lock = AcquireLock(file.etag);
  if (PathExists(snapshot_path)) return absl::OkStatus();

  const std::filesystem::path blob_path = repo_directory_ / "blobs" / file.etag;
  const bool reuses_blob = VerifyFileContents(file, blob_path).ok();
  if (!reuses_blob) RETURN_IF_ERROR(DownloadBlob(file, blob_path, client));
  RETURN_IF_ERROR(CreateDirectories(snapshot_path.parent_path()));
  if (!settings_.disables_symlinks && CreateRelativeSymlink(blob_path, snapshot_path)) {
    return absl::OkStatus();
  }
  // Other snapshots may link to a reused blob.
  return reuses_blob ? CopyBlobAtomically(blob_path, snapshot_path)
                     : RenameFile(blob_path, snapshot_path);
}

std::filesystem::path HubCache::GetMarkerPath(const std::string& commit,
                                              const std::string& file_name) const {
  return repo_directory_ / ".no_exist" / commit / file_name;
}

absl::StatusOr<File> HubCache::AcquireLock(const std::string& lock_name) const {
  const std::filesystem::path lock_path =
      settings_.cache_directory / ".locks" / repo_directory_.filename() / (lock_name + ".lock");
  RETURN_IF_ERROR(CreateDirectories(lock_path.parent_path()));
  ASSIGN_OR_RETURN(File lock_file, File::Open(lock_path, O_RDWR | O_CREAT));
  ASSIGN_OR_RETURN(const bool is_locked, lock_file.TryLock());
  if (!is_locked) {
    spdlog::info("Waiting for another process to release {}", lock_path.string());
    RETURN_IF_ERROR(lock_file.Lock());
  }
  return lock_file;
}

}  // namespace caravan
