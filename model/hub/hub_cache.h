#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/files.h"
#include "model/hub/hub_client.h"
#include "model/hub/hub_settings.h"

namespace caravan {

enum class CachedFileState {
  kCached,
  kNotDownloaded,  // The commit has the file.
  kAbsent,         // The commit has no such file.
  kUnknown,
};

// True for a Git ref name or a commit hash. Such a name is safe to use as a relative path.
bool IsValidRevision(absl::string_view revision);

// One repository in the Hugging Face cache. The layout and locking match huggingface_hub:
//
//   models--OWNER--NAME/blobs/ETAG               file contents; exists only when complete
//   models--OWNER--NAME/blobs/ETAG.incomplete    a resumable partial download
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a symlink to a blob, or the file itself
//   models--OWNER--NAME/.no_exist/COMMIT/FILE    a marker: the commit has no such file
//   models--OWNER--NAME/trees/COMMIT.json        the commit's file list, from `hf download`
//   models--OWNER--NAME/refs/REVISION            a commit hash
//   .locks/models--OWNER--NAME/ETAG.lock         locked while the blob is written
class HubCache {
 public:
  HubCache(HubCacheSettings settings, const std::string& repo_id);

  std::filesystem::path GetSnapshotDirectory(const std::string& commit) const;

  std::optional<std::string> ReadRef(const std::string& revision) const;
  absl::Status WriteRef(const std::string& revision, const std::string& commit) const;

  CachedFileState GetFileState(const std::string& commit, const std::string& file_name) const;
  absl::Status MarkFileAbsent(const std::string& commit, const std::string& file_name) const;

  // Adds `file` to the snapshot of its commit, and downloads the blob unless it is cached and
  // intact. Writes nothing if the snapshot has the file.
  absl::Status AddFile(const HubFileMetadata& file, HubClient& client) const;

 private:
  std::filesystem::path GetMarkerPath(const std::string& commit,
                                      const std::string& file_name) const;
  absl::StatusOr<File> AcquireLock(const std::string& lock_name) const;

  const HubCacheSettings settings_;
  const std::filesystem::path repo_directory_;
};

}  // namespace caravan
