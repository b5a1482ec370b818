#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"

namespace caravan {

inline constexpr char kDefaultModel[] = "HuggingFaceTB/SmolLM2-135M-Instruct";

using SleepFunction = std::function<void(absl::Duration)>;

// Returns the model directory for `path_or_repo_id`. An existing directory is returned unchanged. A
// repository id such as kDefaultModel is looked up in the Hugging Face cache, which is shared with
// huggingface_hub, and missing files are downloaded, all from one commit. A fully cached model
// needs no network request. Multiple processes may resolve the same repository concurrently.
//
// `revision` is a branch, a tag or a commit hash, or empty for the main branch. It must be empty
// for a directory. `sleep_function` waits before each retry.
//
// Returns UNAVAILABLE only if a download is required and either the connection fails or
// HF_HUB_OFFLINE is set. An HTTP error response never maps to UNAVAILABLE.
absl::StatusOr<std::filesystem::path> ResolveModel(
    const std::string& path_or_repo_id, const std::string& revision = "",
    const SleepFunction& sleep_function = absl::SleepFor);

// Like ResolveModel, for the two files of a PEFT adapter. A repository id may end in "@REVISION".
absl::StatusOr<std::filesystem::path> ResolveAdapter(
    const std::string& source, const SleepFunction& sleep_function = absl::SleepFor);

}  // namespace caravan
