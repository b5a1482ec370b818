#pragma once

// The format of a keys file. Error messages never contain any part of a line.

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace caravan {

// The prefixes of generated tenant names. A keys file cannot use them.
inline constexpr absl::string_view kKeyTenantPrefix = "key:";
inline constexpr absl::string_view kCertificateTenantPrefix = "cert:";

// Shorter than 32 bytes in hexadecimal, so that such a key is not mistaken for a name and logged.
inline constexpr int kMaxTenantNameLength = 63;

struct ApiKeyEntry {
  std::string tenant_name;  // Empty if the line has only a key.
  std::string key;
  int line_number = 0;
};

// Parses lines of `KEY` or `TENANT KEY`, and requires at least one. A line that starts with # is a
// comment. Each key has one tenant, and no key is also a tenant's name. `file_name` is for errors.
absl::StatusOr<std::vector<ApiKeyEntry>> ParseApiKeys(absl::string_view contents,
                                                      absl::string_view file_name);

absl::StatusOr<std::vector<ApiKeyEntry>> ReadApiKeyFile(const std::filesystem::path& path);

absl::Status ValidateApiKey(absl::string_view key);

}  // namespace caravan
