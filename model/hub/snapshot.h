#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/checkpoint/model_directory.h"
#include "model/hub/hub_cache.h"
#include "model/hub/hub_client.h"

namespace caravan {

inline constexpr char kRepositoryDisplayName[] = "the repository";

absl::Status MakeMissingAdapterFileError(absl::string_view file_name);

// The files of one commit in the cache.
class Snapshot : public ModelFileSource {
 public:
  // If `client` is null, only the cache is used: a file that must be downloaded is UNAVAILABLE, and
  // a file in the unknown state counts as absent. `cache` and `client` must outlive the snapshot.
  Snapshot(const HubCache& cache, std::string commit, HubClient* client);

  // Fetches every file that can affect the model's output.
  absl::Status FetchModelFiles();

  absl::Status FetchAdapterFiles();

  std::filesystem::path GetDirectory() const override;
  std::string GetDisplayName() const override { return kRepositoryDisplayName; }
  absl::StatusOr<bool> FetchFile(const std::string& file_name) override;
  absl::StatusOr<std::vector<std::string>> ListFiles() override;

  const std::string& commit() const { return commit_; }

  // The files that counted as absent only because there is no client.
  const std::vector<std::string>& unchecked_files() const { return unchecked_files_; }

 private:
  absl::Status FetchOptionalFiles();
  absl::Status FetchQuantizationFiles();
  absl::Status FetchTokenizerFile();

  const HubCache& cache_;
  const std::string commit_;
  HubClient* const client_;
  std::vector<std::string> unchecked_files_;
};

}  // namespace caravan
