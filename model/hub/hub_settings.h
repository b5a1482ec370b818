#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace caravan {

// The settings come from huggingface_hub's environment variables. An empty value counts as unset.

struct HubCacheSettings {
  // HF_HUB_CACHE or HUGGINGFACE_HUB_CACHE, by default $HF_HOME/hub. HF_HOME defaults to
  // $XDG_CACHE_HOME/huggingface, and then to ~/.cache/huggingface.
  std::filesystem::path cache_directory;
  // HF_HUB_DISABLE_SYMLINKS.
  bool disables_symlinks = false;
  // HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE, whichever enables offline mode. Empty if online.
  std::string offline_variable;
};

absl::StatusOr<HubCacheSettings> ReadHubCacheSettings();

struct AccessToken {
  std::string value;   // Empty if there is no token.
  std::string source;  // The variable or the file that supplied `value`.
};

struct HubClientSettings {
  // HF_ENDPOINT, without trailing slashes.
  std::string endpoint;
  // The first of: the stored token of HF_PROFILE, HF_TOKEN, HUGGING_FACE_HUB_TOKEN, and the
  // contents of $HF_TOKEN_PATH (by default $HF_HOME/token). Empty if HF_HUB_DISABLE_IMPLICIT_TOKEN
  // is set.
  AccessToken access_token;
  // SSL_CERT_FILE and SSL_CERT_DIR. If both are empty, the system's CA certificates are used.
  std::string ca_file;
  std::string ca_directory;
  // HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT. Both are idle timeouts.
  absl::Duration metadata_timeout;
  absl::Duration download_timeout;
  // HF_HUB_DISABLE_PROGRESS_BARS.
  bool disables_progress_bars = false;
};

absl::StatusOr<HubClientSettings> ReadHubClientSettings();

// Parses the INI file that `hf auth login` writes. Returns an empty string if `profile` is absent.
std::string FindProfileToken(absl::string_view stored_tokens, absl::string_view profile);

// Expands a leading "~" component, $NAME and ${NAME}. An unset variable is not expanded.
std::string ExpandPath(absl::string_view path);

}  // namespace caravan
