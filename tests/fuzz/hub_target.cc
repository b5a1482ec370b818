// A fuzz target for the hub client's parsers of response headers, revisions and settings.

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "model/hub/hub_cache.h"
#include "model/hub/hub_file.h"
#include "model/hub/hub_settings.h"
#include "model/hub/retry_policy.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

void CheckPathIsUnderCacheRoot(const std::string& relative_path) {
  const std::string path = (std::filesystem::path("/cache") / relative_path).lexically_normal();
  CheckOrAbort(path == "/cache/" + relative_path && !relative_path.empty());
}

// Parses `input` as lines of "name:value" headers, and as a whole as each kind of setting.
void FuzzHubParsers(absl::string_view input) {
  HubResponse response = {.status_code = 429};
  for (const absl::string_view line : absl::StrSplit(input, '\n')) {
    const std::pair<std::string, std::string> header =
        absl::StrSplit(line, absl::MaxSplits(':', 1));
    response.headers.insert(header);
  }
  CheckOrAbort(ParseRetryDelay(response).value_or(absl::ZeroDuration()) >= absl::ZeroDuration());
  if (const auto file = ParseFileMetadata("config.json", response); file.ok()) {
    CheckPathIsUnderCacheRoot(file->commit);
    CheckPathIsUnderCacheRoot(file->etag);
    CheckOrAbort(file->size_bytes.value_or(0) >= 0);
  }

  const std::string text(input);
  if (IsValidRevision(text)) CheckPathIsUnderCacheRoot(text);
  CheckOrAbort(text.contains(FindProfileToken(text, "a")));
  CheckOrAbort(ExpandPath(text) == text || text.contains('$') || text.starts_with('~'));
}

std::vector<std::string> MakeHubSeeds() {
  return {"x-repo-commit:" + std::string(40, 'a') + "\nx-linked-etag:W/\"ab\"\nx-linked-size:5",
          "ratelimit:\"resolvers\";r=0;t=55\nretry-after:1", "refs/pr/1", "~/${HOME}/$USER",
          "[oauth-a]\nhf_token = hf_a\n"};
}

}  // namespace

FuzzTarget MakeHubTarget() { return {FuzzHubParsers, MakeHubSeeds}; }

}  // namespace caravan
