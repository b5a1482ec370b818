#include "model/hub/snapshot.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/files.h"
#include "base/json.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/file_names.h"

namespace caravan {

absl::Status MakeMissingAdapterFileError(absl::string_view file_name) {
  return InvalidArgument(
      "%s has no %s; an adapter must be in the format of PEFT's save_pretrained()",
      kRepositoryDisplayName, file_name);
}

Snapshot::Snapshot(const HubCache& cache, std::string commit, HubClient* client)
    : cache_(cache), commit_(std::move(commit)), client_(client) {}

absl::Status Snapshot::FetchModelFiles() {
  RETURN_IF_ERROR(FetchModelConfig(*this));
  RETURN_IF_ERROR(FetchOptionalFiles());
  RETURN_IF_ERROR(FetchTokenizerFile());
  // Reject an unsupported model before downloading its weights.
  if (client_ != nullptr) RETURN_IF_ERROR(LoadModelConfig(GetDirectory()).status());
  RETURN_IF_ERROR(FetchWeightFiles(*this).status());
  return FetchQuantizationFiles();
}

absl::Status Snapshot::FetchAdapterFiles() {
  for (const char* file_name : {kAdapterConfigFile, kAdapterWeightsFile}) {
    ASSIGN_OR_RETURN(const bool has_file, FetchFile(file_name));
    if (!has_file) return MakeMissingAdapterFileError(file_name);
  }
  return absl::OkStatus();
}

std::filesystem::path Snapshot::GetDirectory() const {
  return cache_.GetSnapshotDirectory(commit_);
}

absl::StatusOr<bool> Snapshot::FetchFile(const std::string& file_name) {
  const CachedFileState state = cache_.GetFileState(commit_, file_name);
  if (state == CachedFileState::kCached) return true;
  if (state == CachedFileState::kAbsent) return false;
  if (client_ == nullptr) {
    if (state == CachedFileState::kNotDownloaded) {
      return absl::UnavailableError(absl::StrCat(file_name, " is not cached"));
    }
    unchecked_files_.push_back(file_name);
    return false;
  }

  ASSIGN_OR_RETURN(const std::optional<HubFileMetadata> file,
                   client_->FetchMetadata(commit_, file_name));
  if (file) {
    RETURN_IF_ERROR(cache_.AddFile(*file, *client_));
  } else if (const absl::Status status = cache_.MarkFileAbsent(commit_, file_name); !status.ok()) {
    // A marker only saves a request, and the cache may be read-only.
    spdlog::debug("{}", std::string(status.message()));
  }
  return file.has_value();
}

absl::StatusOr<std::vector<std::string>> Snapshot::ListFiles() {
  if (client_ != nullptr) return client_->ListFiles(commit_);
  return ListDirectory(GetDirectory()).value_or(std::vector<std::string>());
}

absl::Status Snapshot::FetchOptionalFiles() {
  RETURN_IF_ERROR(FetchFile(kTokenizerConfigFile).status());
  // This key supersedes two older files, so a snapshot is complete without them.
  const bool has_added_tokens_decoder = ReadJsonFile(GetDirectory() / kTokenizerConfigFile)
                                            .value_or(Json())
                                            .contains("added_tokens_decoder");
  for (const std::string file_name : kOptionalFiles) {
    if (file_name == kTokenizerConfigFile) continue;
    const bool is_superseded = has_added_tokens_decoder && (file_name == kSpecialTokensMapFile ||
                                                            file_name == kAddedTokensFile);
    if (!is_superseded) {
      RETURN_IF_ERROR(FetchFile(file_name).status());
    } else if (client_ != nullptr) {
      FetchFile(file_name).IgnoreError();
    }
  }
  return absl::OkStatus();
}

// Only an older GPTQ or AWQ checkpoint needs these files, so other models make no request for them.
// An invalid config or checkpoint is reported when the model is loaded.
absl::Status Snapshot::FetchQuantizationFiles() {
  const absl::StatusOr<Json> config = ReadJsonFile(GetDirectory() / kConfigFile);
  if (!config.ok() || !GetMemberOrNull(*config, "quantization_config").is_null()) {
    return absl::OkStatus();
  }
  const auto checkpoint = Checkpoint::Open(GetDirectory());
  if (!checkpoint.ok() || !(*checkpoint)->HasTensor("model.layers.0.mlp.down_proj.qweight")) {
    return absl::OkStatus();
  }
  for (const QuantizationFile& file : kQuantizationFiles) {
    ASSIGN_OR_RETURN(const bool has_file, FetchFile(file.name));
    if (has_file) break;
  }
  return absl::OkStatus();
}

absl::Status Snapshot::FetchTokenizerFile() {
  ASSIGN_OR_RETURN(const bool has_tokenizer, FetchFile(kTokenizerFile));
  if (has_tokenizer) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> file_names, ListFiles());
  return InvalidArgument(
      "%s has no %s%s; save the model to a directory with transformers, and its tokenizer with "
      "AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIRECTORY)",
      GetDisplayName(), kTokenizerFile,
      std::ranges::contains(file_names, "tokenizer.model")
          ? ", and its tokenizer.model (a SentencePiece or tiktoken model) is not supported"
          : "");
}

}  // namespace caravan
