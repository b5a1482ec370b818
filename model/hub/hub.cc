#include "model/hub/hub.h"

#include <algorithm>
#include <array>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "model/checkpoint/model_directory.h"
#include "model/hub/hub_cache.h"
#include "model/hub/hub_client.h"
#include "model/hub/hub_settings.h"
#include "model/hub/snapshot.h"

namespace caravan {
namespace {

// A repository id has the form OWNER/NAME.
bool IsValidRepoId(absl::string_view repo_id) {
  const auto is_valid_segment = [](absl::string_view segment) {
    return !segment.empty() && segment.front() != '.' && std::ranges::all_of(segment, [](char c) {
      return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
    });
  };
  const std::vector<absl::string_view> segments = absl::StrSplit(repo_id, '/');
  // The hub forbids "--", because it encodes the slash in cache directory names.
  return segments.size() == 2 && std::ranges::all_of(segments, is_valid_segment) &&
         !absl::StrContains(repo_id, "--");
}

absl::StatusOr<std::string> NormalizeRevision(const std::string& revision) {
  if (revision.empty()) return "main";
  if (!IsValidRevision(revision)) {
    return InvalidArgument("`revision` must be a branch, a tag or a commit hash, not \"%s\"",
                           revision);
  }
  const std::string lowercase_revision = absl::AsciiStrToLower(revision);
  return IsCommitHash(lowercase_revision) ? lowercase_revision : revision;
}

bool HasCachedWeights(const Snapshot& snapshot) {
  return std::ranges::any_of(
      ListDirectory(snapshot.GetDirectory()).value_or(std::vector<std::string>()),
      [](const std::string& file_name) { return file_name.ends_with(".safetensors"); });
}

bool MayLackStopTokens(const Snapshot& snapshot) {
  return std::ranges::contains(snapshot.unchecked_files(), kGenerationConfigFile) ||
         std::ranges::contains(snapshot.unchecked_files(), kTokenizerConfigFile);
}

std::filesystem::path UseUncheckedSnapshot(const Snapshot& snapshot, absl::string_view reason) {
  spdlog::warn("Using {} without checking whether the hub also has {}: {}",
               snapshot.GetDirectory().string(), absl::StrJoin(snapshot.unchecked_files(), ", "),
               std::string(reason));
  return snapshot.GetDirectory();
}

enum class RepositoryKind { kModel, kAdapter };

// Finds or downloads the snapshot of one revision of a repository.
class RevisionResolver {
 public:
  RevisionResolver(const HubCacheSettings& settings, std::string repo_id, std::string revision,
                   SleepFunction sleep_function, RepositoryKind kind)
      : is_adapter_(kind == RepositoryKind::kAdapter),
        repo_id_(std::move(repo_id)),
        revision_(std::move(revision)),
        offline_variable_(settings.offline_variable),
        sleep_function_(std::move(sleep_function)),
        cache_(settings, repo_id_) {}

  absl::StatusOr<std::filesystem::path> ResolveSnapshot() {
    const std::optional<std::string> commit =
        IsCommitHash(revision_) ? revision_ : cache_.ReadRef(revision_);
    if (!commit || !PathExists(cache_.GetSnapshotDirectory(*commit))) {
      if (is_offline()) return MakeOfflineError("is not cached");
      return DownloadSnapshot(revision_);
    }

    Snapshot snapshot(cache_, *commit, /*client=*/nullptr);
    absl::Status status = FetchFiles(snapshot);
    if (status.ok()) return CompleteUsableSnapshot(snapshot);
    const bool may_be_incomplete =
        absl::IsUnavailable(status) || !snapshot.unchecked_files().empty();
    if (is_offline()) {
      if (!may_be_incomplete) return status;
      return MakeOfflineError(absl::StrCat("is not fully cached (", status.message(), ")"));
    }
    // A ref whose weights are cached is never updated, because other programs share the ref.
    if (!HasCachedWeights(snapshot)) return DownloadSnapshot(revision_);
    return may_be_incomplete ? DownloadSnapshot(*commit) : status;
  }

 private:
  bool is_offline() const { return !offline_variable_.empty(); }

  absl::Status FetchFiles(Snapshot& snapshot) const {
    return is_adapter_ ? snapshot.FetchAdapterFiles() : snapshot.FetchModelFiles();
  }

  absl::Status MakeOfflineError(absl::string_view cache_state) const {
    return absl::UnavailableError(absl::StrFormat("%s is set, but revision \"%s\" %s",
                                                  offline_variable_, revision_, cache_state));
  }

  // The network settings are read, and so validated, only if a request is needed.
  absl::Status EnsureClient() {
    if (client_) return absl::OkStatus();
    ASSIGN_OR_RETURN(HubClientSettings settings, ReadHubClientSettings());
    client_.emplace(std::move(settings), repo_id_, sleep_function_);
    return absl::OkStatus();
  }

  // `snapshot` has every required file, but another program may have omitted optional files.
  absl::StatusOr<std::filesystem::path> CompleteUsableSnapshot(const Snapshot& snapshot) {
    if (snapshot.unchecked_files().empty()) return snapshot.GetDirectory();
    if (is_offline()) return UseUncheckedSnapshot(snapshot, offline_variable_ + " is set");
    RETURN_IF_ERROR(EnsureClient());
    const auto probe_commit = [&](HubClient::RetryMode retry_mode) {
      return client_->FetchMetadata(snapshot.commit(), kConfigFile, retry_mode).status();
    };
    // A cached model must load promptly without a network or a token.
    absl::Status status = probe_commit(HubClient::RetryMode::kSingleAttempt);
    if (absl::IsUnknown(status) && MayLackStopTokens(snapshot)) {
      status = probe_commit(HubClient::RetryMode::kRetryTransientErrors);
    } else if (!status.ok()) {
      return UseUncheckedSnapshot(snapshot, status.message());
    }
    if (status.ok()) status = Snapshot(cache_, snapshot.commit(), &*client_).FetchModelFiles();
    if (status.ok()) return snapshot.GetDirectory();
    if (absl::IsInvalidArgument(status)) return status;
    return absl::Status(
        status.code(),
        absl::StrCat(status.message(), "; to use only the cached files, set HF_HUB_OFFLINE=1"));
  }

  // Downloads the missing files of `preferred_revision`, or of revision_ if the hub no longer has
  // `preferred_revision`.
  absl::StatusOr<std::filesystem::path> DownloadSnapshot(const std::string& preferred_revision) {
    RETURN_IF_ERROR(EnsureClient());
    const char* const config_name = is_adapter_ ? kAdapterConfigFile : kConfigFile;
    auto config_file = client_->FetchMetadata(preferred_revision, config_name);
    if (absl::IsNotFound(config_file.status()) && preferred_revision != revision_) {
      config_file = client_->FetchMetadata(revision_, config_name);
    }
    RETURN_IF_ERROR(config_file.status());
    if (!config_file->has_value()) {
      if (is_adapter_) return MakeMissingAdapterFileError(config_name);
      return MakeMissingConfigError(kRepositoryDisplayName, client_->ListFiles(revision_).value_or(
                                                                std::vector<std::string>()));
    }

    Snapshot snapshot(cache_, (*config_file)->commit, &*client_);
    spdlog::info("Fetching {} into {}", repo_id_, snapshot.GetDirectory().string());
    RETURN_IF_ERROR(cache_.AddFile(**config_file, *client_));
    RETURN_IF_ERROR(FetchFiles(snapshot));
    if (revision_ != snapshot.commit()) {
      if (const absl::Status status = cache_.WriteRef(revision_, snapshot.commit()); !status.ok()) {
        spdlog::warn("Revision \"{}\" will not be available offline: {}", revision_,
                     std::string(status.message()));
      }
    }
    return snapshot.GetDirectory();
  }

  const bool is_adapter_;
  const std::string repo_id_;
  const std::string revision_;
  const std::string offline_variable_;
  const SleepFunction sleep_function_;
  const HubCache cache_;
  std::optional<HubClient> client_;
};

absl::StatusOr<std::filesystem::path> ResolveRepository(const std::string& repo_id,
                                                        const std::string& revision,
                                                        const SleepFunction& sleep_function,
                                                        RepositoryKind kind) {
  ASSIGN_OR_RETURN(const std::string normalized_revision, NormalizeRevision(revision));
  ASSIGN_OR_RETURN(const HubCacheSettings settings, ReadHubCacheSettings());
  absl::StatusOr<std::filesystem::path> directory =
      RevisionResolver(settings, repo_id, normalized_revision, sleep_function, kind)
          .ResolveSnapshot();
  if (!directory.ok()) return WithContext(repo_id, directory.status());
  return directory;
}

absl::Status MakeNotDirectoryError(const std::filesystem::path& path) {
  const std::optional<std::string> format_description =
      DescribeUnsupportedFormat(std::array{path.filename().string()});
  return InvalidArgument(
      "%s is a file, but a model is a directory with %s and safetensors weights%s", path.string(),
      kConfigFile, format_description ? "; cannot load " + *format_description : "");
}

}  // namespace

absl::StatusOr<std::filesystem::path> ResolveModel(const std::string& path_or_repo_id,
                                                   const std::string& revision,
                                                   const SleepFunction& sleep_function) {
  std::error_code error;
  const std::filesystem::file_status file_status = std::filesystem::status(path_or_repo_id, error);
  if (std::filesystem::is_directory(file_status)) {
    if (revision.empty()) return path_or_repo_id;
    return InvalidArgument("`revision` applies only to a repository id, but %s is a directory",
                           path_or_repo_id);
  }
  if (std::filesystem::exists(file_status)) return MakeNotDirectoryError(path_or_repo_id);
  if (!IsValidRepoId(path_or_repo_id)) {
    return InvalidArgument(
        "\"%s\" is neither a directory (%s) nor a Hugging Face repository id such as %s",
        path_or_repo_id, error.message(), kDefaultModel);
  }
  return ResolveRepository(path_or_repo_id, revision, sleep_function, RepositoryKind::kModel);
}

absl::StatusOr<std::filesystem::path> ResolveAdapter(const std::string& source,
                                                     const SleepFunction& sleep_function) {
  if (std::error_code error; std::filesystem::is_directory(source, error)) return source;
  if (PathExists(source)) {
    return InvalidArgument("%s is a file, but an adapter is a directory with %s and %s", source,
                           kAdapterConfigFile, kAdapterWeightsFile);
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(source, absl::MaxSplits('@', 1));
  const auto& [repo_id, revision] = parts;
  if (!IsValidRepoId(repo_id) || !(revision.empty() || IsValidRevision(revision))) {
    return InvalidArgument(
        "\"%s\" is neither a directory nor a Hugging Face repository, as OWNER/NAME or "
        "OWNER/NAME@REVISION",
        source);
  }
  return ResolveRepository(repo_id, revision, sleep_function, RepositoryKind::kAdapter);
}

}  // namespace caravan
