#include "model/hub/hub_client.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/progress_bar.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "base/text.h"
#include "model/checkpoint/file_names.h"
#include "model/hub/retry_policy.h"

namespace caravan {
namespace {

constexpr int64_t kBytesPerMegabyte = 1'000'000;

// Writes are positioned instead of appended, so that two processes write identical bytes at each
// offset on a file system where flock(2) has no effect.
absl::Status SeekToOffset(File& file, int64_t offset) {
  if (lseek(file.descriptor(), offset, SEEK_SET) >= 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot seek in " + file.path().string());
}

// Such as "HTTP 429: Too many requests, retry after 900 s".
std::string FormatHttpError(const HubResponse& response) {
  std::string description = absl::StrCat("HTTP ", response.status_code);
  if (const std::string message = response.GetHeader("x-error-message"); !message.empty()) {
    absl::StrAppend(&description, ": ", EscapeControlCharacters(message));
  }
  if (const std::optional<absl::Duration> delay = ParseRetryDelay(response)) {
    absl::StrAppend(&description, ", retry after ", absl::ToInt64Seconds(*delay), " s");
  }
  return description;
}

}  // namespace

HubClient::HubClient(HubClientSettings settings, std::string repo_id, SleepFunction sleep_function)
    : settings_(std::move(settings)),
      repo_id_(std::move(repo_id)),
      sleep_function_(std::move(sleep_function)),
      http_client_(settings_) {}

absl::StatusOr<std::optional<HubFileMetadata>> HubClient::FetchMetadata(
    const std::string& revision, const std::string& file_name, RetryMode retry_mode) {
  // A mirror may have to fetch the file before it responds.
  constexpr absl::Duration kMinRetryTimeout = absl::Seconds(60);
  const std::string url = BuildFileUrl(revision, file_name);
  absl::StatusOr<HubResponse> response = http_client_.SendHead(url, settings_.metadata_timeout);
  RetryPolicy retry_policy(sleep_function_);
  while (retry_mode == RetryMode::kRetryTransientErrors &&
         retry_policy.WaitBeforeRetry(url, response)) {
    response = http_client_.SendHead(url, std::max(settings_.metadata_timeout, kMinRetryTimeout));
  }
  RETURN_IF_ERROR(response.status());

  if (response->status_code == 404) {
    // Mirrors omit X-Error-Code. If the commit is known to exist, a 404 can only refer to the file.
    const std::string error_code = response->GetHeader("x-error-code");
    if (error_code == "EntryNotFound" || (error_code.empty() && revision == confirmed_commit_)) {
      return std::nullopt;
    }
  }
  if (response->status_code >= 400) return ConvertHttpError(url, revision, *response);
  absl::StatusOr<HubFileMetadata> file = ParseFileMetadata(file_name, *response);
  if (!file.ok()) return WithContext(url, file.status());
  if (IsCommitHash(revision) && file->commit != revision) {
    return absl::NotFoundError(absl::StrFormat("%s: the response is for commit %s, expected %s",
                                               url, file->commit, revision));
  }
  confirmed_commit_ = file->commit;
  return *std::move(file);
}

absl::StatusOr<std::vector<std::string>> HubClient::ListFiles(const std::string& revision) {
  constexpr size_t kMaxBodyBytes = 64 << 20;
  const std::string url = absl::StrCat(settings_.endpoint, "/api/models/", repo_id_, "/revision/",
                                       EscapeUrlSegment(revision));
  std::string body;
  const auto append_chunk = [&](const HubResponse&, absl::string_view chunk) {
    absl::StrAppend(&body, chunk);
    if (body.size() <= kMaxBodyBytes) return absl::OkStatus();
    return InvalidArgument("%s: the response exceeds %d bytes", url, kMaxBodyBytes);
  };
  RetryPolicy retry_policy(sleep_function_);
  absl::StatusOr<HubResponse> response;
  do {
    body.clear();
    response = http_client_.SendGet(url, /*range_start=*/0, append_chunk);
  } while (retry_policy.WaitBeforeRetry(url, response));

  std::vector<std::string> file_names;
  const Json model_info = ParseJson(body).value_or(Json());
  for (const Json& sibling : GetMemberOrNull(model_info, "siblings")) {
    const Json& path = GetMemberOrNull(sibling, "rfilename");
    if (path.is_string() && !path.get<std::string>().contains('/')) file_names.push_back(path);
  }
  if (!file_names.empty()) return file_names;
  for (const char* file_name : {kAdapterConfigFile, "params.json", "pytorch_model.bin",
                                "pytorch_model.bin.index.json", "tokenizer.model"}) {
    ASSIGN_OR_RETURN(const auto file, FetchMetadata(revision, file_name));
    if (file) file_names.emplace_back(file_name);
  }
  return file_names;
}

absl::Status HubClient::DownloadFile(const HubFileMetadata& file,
                                     const std::filesystem::path& partial_path) {
  // The second attempt replaces a corrupt transfer, or a corrupt prefix from an earlier process.
  constexpr int kMaxAttempts = 2;
  absl::StatusOr<File> opened_file = File::Open(partial_path, O_WRONLY | O_CREAT);
  RETURN_IF_ERROR(WithContext(file.name + " cannot be cached", opened_file.status()));
  File& output_file = *opened_file;
  for (int num_attempts = 1;; ++num_attempts) {
    absl::Status status = DownloadWithRetries(file, output_file);
    if (status.ok()) status = VerifyFileContents(file, partial_path);
    if (status.ok()) return output_file.Sync();
    if (!absl::IsDataLoss(status)) return status;
    RETURN_IF_ERROR(output_file.Truncate(0));
    if (num_attempts == kMaxAttempts) {
      return absl::DataLossError(absl::StrCat(status.message(), "; the file was not cached"));
    }
    spdlog::warn("{}; retrying the download", std::string(status.message()));
  }
}

absl::Status HubClient::DownloadWithRetries(const HubFileMetadata& file, File& output_file) {
  const std::string url = BuildFileUrl(file.commit, file.name);
  RetryPolicy retry_policy(sleep_function_);
  ASSIGN_OR_RETURN(int64_t max_downloaded_bytes, output_file.GetSizeBytes());
  while (!file.size_bytes || max_downloaded_bytes < *file.size_bytes) {
    const absl::StatusOr<HubResponse> response = RequestRemainingBytes(file, output_file);
    if (response.ok() && response->is_success()) break;
    // Only a new maximum resets the retry count, which guarantees termination.
    ASSIGN_OR_RETURN(const int64_t downloaded_bytes, output_file.GetSizeBytes());
    if (downloaded_bytes > max_downloaded_bytes) retry_policy.ResetRetryCount();
    max_downloaded_bytes = std::max(max_downloaded_bytes, downloaded_bytes);
    if (!retry_policy.WaitBeforeRetry(url, response)) {
      return response.ok() ? ConvertHttpError(url, file.commit, *response) : response.status();
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<HubResponse> HubClient::RequestRemainingBytes(const HubFileMetadata& file,
                                                             File& output_file) {
  // Without `size_bytes`, a complete file is indistinguishable from a partial one.
  if (!file.size_bytes) RETURN_IF_ERROR(output_file.Truncate(0));
  ASSIGN_OR_RETURN(int64_t downloaded_bytes, output_file.GetSizeBytes());

  std::optional<ProgressBar> progress_bar;
  if (file.size_bytes > kBytesPerMegabyte && !settings_.disables_progress_bars) {
    progress_bar.emplace(file.name, *file.size_bytes, "MB", kBytesPerMegabyte);
  }
  bool is_first_chunk = true;
  const auto write_chunk = [&](const HubResponse& response, absl::string_view chunk) {
    if (std::exchange(is_first_chunk, false)) {
      if (downloaded_bytes > 0 && response.status_code != 206) {
        RETURN_IF_ERROR(output_file.Truncate(0));
        downloaded_bytes = 0;
      }
      RETURN_IF_ERROR(SeekToOffset(output_file, downloaded_bytes));
    }
    downloaded_bytes += std::ssize(chunk);
    if (file.size_bytes && downloaded_bytes > *file.size_bytes) {
      return absl::DataLossError(absl::StrFormat(
          "the download of %s is longer than the expected %d bytes", file.name, *file.size_bytes));
    }
    if (progress_bar) progress_bar->Update(downloaded_bytes);
    return output_file.Write(chunk);
  };
  return http_client_.SendGet(BuildFileUrl(file.commit, file.name), downloaded_bytes, write_chunk);
}

std::string HubClient::BuildFileUrl(const std::string& revision,
                                    const std::string& file_name) const {
  std::vector<std::string> segments = absl::StrSplit(file_name, '/');
  std::ranges::transform(segments, segments.begin(), EscapeUrlSegment);
  return absl::StrCat(settings_.endpoint, "/", repo_id_, "/resolve/", EscapeUrlSegment(revision),
                      "/", absl::StrJoin(segments, "/"));
}

absl::Status HubClient::ConvertHttpError(const std::string& url, const std::string& revision,
                                         const HubResponse& response) const {
  const AccessToken& token = settings_.access_token;
  const std::string repo_url = absl::StrCat(settings_.endpoint, "/", repo_id_);
  const std::string error_code = response.GetHeader("x-error-code");
  const std::string http_error = FormatHttpError(response);
  const std::string token_hint =
      token.value.empty()
          ? "set HF_TOKEN to an access token"
          : absl::StrCat("check that the token in ", token.source, " is valid and has access");
  if (error_code == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrCat("the model is gated: accept its terms at ", repo_url, " and ", token_hint));
  }
  if (error_code == "RevisionNotFound") {
    return absl::NotFoundError(
        absl::StrFormat("%s has no branch, tag or commit \"%s\"", repo_url, revision));
  }
  if (response.status_code == 401 && !token.value.empty()) {
    return absl::UnauthenticatedError(absl::StrFormat(
        "the hub rejected the access token in %s (%s); replace it if it is expired or revoked%s",
        token.source, http_error,
        error_code == "RepoNotFound" ? ", and check the repository id" : ""));
  }
  // Without a token, a nonexistent repository is also a 401, to hide private repositories.
  if (response.status_code == 401 || response.status_code == 404) {
    return absl::NotFoundError(absl::StrFormat(
        "there is no such directory, and no such model at %s with revision \"%s\" (%s); if the "
        "model is private, %s",
        repo_url, revision, http_error, token_hint));
  }
  if (response.status_code == 403) {
    return absl::PermissionDeniedError(
        absl::StrFormat("access to %s is denied (%s); %s", url, http_error, token_hint));
  }
  return absl::UnknownError(absl::StrCat("cannot fetch ", url, ": ", http_error));
}

}  // namespace caravan
