#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "model/hub/http_client.h"

namespace caravan {

// `commit` and `etag` are validated, so they are safe to use as path components.
struct HubFileMetadata {
  std::string name;
  std::string commit;
  std::string etag;  // On the hub, the SHA-256 of a Git LFS file, or else the Git object id.
  std::optional<int64_t> size_bytes;
};

// True for 40 or 64 lowercase hexadecimal digits: a repository uses SHA-1 or SHA-256.
bool IsCommitHash(absl::string_view text);

// Parses the response to a HEAD request for `file_name`.
absl::StatusOr<HubFileMetadata> ParseFileMetadata(const std::string& file_name,
                                                  const HubResponse& response);

// DATA_LOSS unless the contents of `path` match the size and the ETag of `file`. If the ETag is not
// a digest, a JSON file's syntax is checked instead.
absl::Status VerifyFileContents(const HubFileMetadata& file, const std::filesystem::path& path);

}  // namespace caravan
