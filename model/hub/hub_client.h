#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/files.h"
#include "model/hub/http_client.h"
#include "model/hub/hub.h"
#include "model/hub/hub_file.h"
#include "model/hub/hub_settings.h"

namespace caravan {

// A Hugging Face hub client for one repository. Not thread-safe. The errors are:
//
//   UNAVAILABLE                         a transport failure
//   NOT_FOUND                           no such repository or revision
//   UNAUTHENTICATED, PERMISSION_DENIED  a rejected or insufficient access token
//   UNKNOWN                             any other HTTP error status
class HubClient {
 public:
  enum class RetryMode { kSingleAttempt, kRetryTransientErrors };

  HubClient(HubClientSettings settings, std::string repo_id, SleepFunction sleep_function);

  // Returns nullopt if `revision` has no such file.
  absl::StatusOr<std::optional<HubFileMetadata>> FetchMetadata(
      const std::string& revision, const std::string& file_name,
      RetryMode retry_mode = RetryMode::kRetryTransientErrors);

  // Returns the names of the top-level files of `revision`. If the endpoint is a mirror without the
  // hub's API, returns only the well-known names of unsupported formats that exist.
  absl::StatusOr<std::vector<std::string>> ListFiles(const std::string& revision);

  // Resumes the download at the end of `partial_path`, and verifies the result. On success the file
  // is complete and synced to disk. On failure it contains a prefix that a later call can resume.
  absl::Status DownloadFile(const HubFileMetadata& file, const std::filesystem::path& partial_path);

 private:
  std::string BuildFileUrl(const std::string& revision, const std::string& file_name) const;
  absl::Status ConvertHttpError(const std::string& url, const std::string& revision,
                                const HubResponse& response) const;
  absl::Status DownloadWithRetries(const HubFileMetadata& file, File& output_file);
  absl::StatusOr<HubResponse> RequestRemainingBytes(const HubFileMetadata& file, File& output_file);

  const HubClientSettings settings_;
  const std::string repo_id_;
  const SleepFunction sleep_function_;
  HttpClient http_client_;
  std::string confirmed_commit_;  // The commit of the latest successful response.
};

}  // namespace caravan
