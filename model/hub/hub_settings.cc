#include "model/hub/hub_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "base/text.h"

namespace caravan {
namespace {

std::optional<std::string> GetNonEmptyEnv(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool IsEnvTrue(const char* name) {
  const std::string value = absl::AsciiStrToLower(GetNonEmptyEnv(name).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::optional<std::string> GetHomeDirectory() {
  if (auto home_directory = GetNonEmptyEnv("HOME")) return home_directory;
  const passwd* user = getpwuid(getuid());
  if (user == nullptr) return std::nullopt;
  return user->pw_dir;
}

std::optional<std::filesystem::path> GetPathEnv(const char* name) {
  return GetNonEmptyEnv(name).transform(ExpandPath);
}

std::optional<std::filesystem::path> GetHfHome() {
  if (auto hf_home = GetPathEnv("HF_HOME")) return hf_home;
  if (const auto cache_home = GetPathEnv("XDG_CACHE_HOME")) return *cache_home / "huggingface";
  if (const auto home_directory = GetHomeDirectory()) {
    return std::filesystem::path(*home_directory) / ".cache/huggingface";
  }
  return std::nullopt;
}

// Returns the path in the first of `variable_names` that is set, or else $HF_HOME/`default_name`.
std::optional<std::filesystem::path> GetHubPath(std::initializer_list<const char*> variable_names,
                                                const char* default_name) {
  for (const char* variable_name : variable_names) {
    if (auto path = GetPathEnv(variable_name)) return path;
  }
  if (const auto hf_home = GetHfHome()) return *hf_home / default_name;
  return std::nullopt;
}

// Removes a byte-order mark and surrounding whitespace. The error never includes the token.
absl::StatusOr<AccessToken> ParseAccessToken(absl::string_view text, const std::string& source) {
  const std::vector<NumberedLine> lines = SplitNonBlankLines(text);
  if (lines.empty()) return AccessToken();
  const absl::string_view value = absl::StripAsciiWhitespace(lines.front().text);
  if (lines.size() > 1 || !std::ranges::all_of(value, absl::ascii_isgraph)) {
    return InvalidArgument("the access token in %s must be one line of ASCII without spaces",
                           source);
  }
  return AccessToken{std::string(value), source};
}

// Returns an empty string if the file cannot be read: a public model needs no token.
std::string ReadTokenFile(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> contents = ReadFile(path);
  if (!contents.ok() && !absl::IsNotFound(contents.status())) {
    spdlog::warn("Continuing without an access token: {}",
                 std::string(contents.status().message()));
  }
  return contents.value_or("");
}

absl::StatusOr<AccessToken> ReadAccessToken() {
  if (IsEnvTrue("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return AccessToken();
  const std::filesystem::path token_path = GetHubPath({"HF_TOKEN_PATH"}, "token").value_or("");
  if (const std::optional<std::string> profile = GetNonEmptyEnv("HF_PROFILE")) {
    const std::filesystem::path stored_tokens_path = token_path.parent_path() / "stored_tokens";
    const std::string token = FindProfileToken(ReadTokenFile(stored_tokens_path), *profile);
    if (token.empty()) {
      spdlog::warn("Continuing without an access token: HF_PROFILE is \"{}\", which is not in {}",
                   *profile, stored_tokens_path.string());
    }
    return ParseAccessToken(token, "HF_PROFILE");
  }
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    ASSIGN_OR_RETURN(AccessToken token, ParseAccessToken(GetNonEmptyEnv(name).value_or(""), name));
    if (!token.value.empty()) return token;
  }
  return ParseAccessToken(ReadTokenFile(token_path), token_path.string());
}

// As in huggingface_hub, 0 selects the default.
absl::StatusOr<absl::Duration> ReadTimeoutEnv(const char* name, absl::Duration default_timeout) {
  constexpr absl::Duration kMaxTimeout = absl::Hours(24);  // Within the range of libcurl's options.
  const std::string value = GetNonEmptyEnv(name).value_or("0");
  int64_t timeout_seconds = 0;
  if (!absl::SimpleAtoi(value, &timeout_seconds) || timeout_seconds < 0) {
    return InvalidArgument("%s must be a positive integer number of seconds, not \"%s\"", name,
                           value);
  }
  if (timeout_seconds == 0) return default_timeout;
  return std::min(absl::Seconds(timeout_seconds), kMaxTimeout);
}

// Splits `text`, which follows a "$", into the variable's name and the length of its reference.
std::pair<std::string, size_t> ParseVariableReference(absl::string_view text) {
  if (const size_t end_index = text.find('}');
      absl::StartsWith(text, "{") && end_index != absl::string_view::npos) {
    return {std::string(text.substr(1, end_index - 1)), end_index + 1};
  }
  const auto is_name_character = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  std::string name(text.begin(), std::ranges::find_if_not(text, is_name_character));
  return {name, name.size()};
}

}  // namespace

absl::StatusOr<HubCacheSettings> ReadHubCacheSettings() {
  const auto cache_directory = GetHubPath({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, "hub");
  if (!cache_directory) {
    return absl::FailedPreconditionError("set HOME or HF_HOME to specify the cache directory");
  }
  const char* offline_variable =
      GetNonEmptyEnv("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
  return HubCacheSettings{.cache_directory = *cache_directory,
                          .disables_symlinks = IsEnvTrue("HF_HUB_DISABLE_SYMLINKS"),
                          .offline_variable = IsEnvTrue(offline_variable) ? offline_variable : ""};
}

absl::StatusOr<HubClientSettings> ReadHubClientSettings() {
  HubClientSettings settings = {
      .endpoint = GetNonEmptyEnv("HF_ENDPOINT").value_or("https://huggingface.co"),
      .ca_file = GetNonEmptyEnv("SSL_CERT_FILE").value_or(""),
      .ca_directory = GetNonEmptyEnv("SSL_CERT_DIR").value_or(""),
      .disables_progress_bars = IsEnvTrue("HF_HUB_DISABLE_PROGRESS_BARS")};
  absl::StripAsciiWhitespace(&settings.endpoint);
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    return InvalidArgument("HF_ENDPOINT must start with https:// or http://, but is \"%s\"",
                           settings.endpoint);
  }
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  ASSIGN_OR_RETURN(settings.access_token, ReadAccessToken());
  ASSIGN_OR_RETURN(settings.metadata_timeout,
                   ReadTimeoutEnv("HF_HUB_ETAG_TIMEOUT", absl::Seconds(10)));
  ASSIGN_OR_RETURN(settings.download_timeout,
                   ReadTimeoutEnv("HF_HUB_DOWNLOAD_TIMEOUT", absl::Seconds(30)));
  return settings;
}

std::string FindProfileToken(absl::string_view stored_tokens, absl::string_view profile) {
  bool is_in_section = false;
  for (const NumberedLine& line : SplitNonBlankLines(stored_tokens)) {
    if (absl::StartsWith(line.text, "[")) {
      is_in_section = line.text == absl::StrCat("[oauth-", profile, "]");
    }
    const std::pair<absl::string_view, absl::string_view> key_and_value =
        absl::StrSplit(line.text, absl::MaxSplits('=', 1));
    if (is_in_section && absl::StripAsciiWhitespace(key_and_value.first) == "hf_token") {
      return std::string(absl::StripAsciiWhitespace(key_and_value.second));
    }
  }
  return "";
}

std::string ExpandPath(absl::string_view path) {
  std::string expanded_path;
  if (path == "~" || absl::StartsWith(path, "~/")) {
    expanded_path = GetHomeDirectory().value_or("~");
    path.remove_prefix(1);
  }
  while (!path.empty()) {
    if (path.front() == '$') {
      const auto [name, reference_length] = ParseVariableReference(path.substr(1));
      if (const char* value = std::getenv(name.c_str())) {
        expanded_path += value;
        path.remove_prefix(1 + reference_length);
        continue;
      }
    }
    expanded_path += path.front();
    path.remove_prefix(1);
  }
  return expanded_path;
}

}  // namespace caravan
