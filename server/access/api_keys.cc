#include "server/access/api_keys.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"

namespace caravan {
namespace {

// Quotes and separators indicate a CSV export, or several keys on one line.
absl::Status ValidateFieldCharacters(absl::string_view field, absl::string_view description) {
  const auto is_allowed = [](char character) {
    return absl::ascii_isgraph(character) && !std::string_view("\"',;").contains(character);
  };
  if (std::ranges::all_of(field, is_allowed)) return absl::OkStatus();
  return InvalidArgument("%s must be printable ASCII with no space, quote, comma or semicolon",
                         description);
}

bool EqualsAnyIgnoreCase(absl::string_view field, std::initializer_list<absl::string_view> words) {
  return std::ranges::any_of(
      words, [field](absl::string_view word) { return absl::EqualsIgnoreCase(field, word); });
}

// Rejects the lines that have two fields without being `TENANT KEY`. Accepting one would create a
// guessable key, merge tenants, or publish a key as a tenant's name.
absl::Status ValidateNamedEntry(const ApiKeyEntry& entry) {
  RETURN_IF_ERROR(ValidateFieldCharacters(entry.tenant_name, "a tenant name"));
  if (entry.tenant_name.size() > kMaxTenantNameLength) {
    return InvalidArgument(
        "a tenant name has at most %d characters and precedes its key, but the first field has %d",
        kMaxTenantNameLength, entry.tenant_name.size());
  }
  for (const absl::string_view prefix : {kKeyTenantPrefix, kCertificateTenantPrefix}) {
    if (absl::StartsWith(entry.tenant_name, prefix)) {
      return InvalidArgument("tenant names that start with \"%s\" are reserved", prefix);
    }
  }
  if (absl::EqualsIgnoreCase(entry.tenant_name, "Bearer")) {
    return InvalidArgument("\"Bearer\" is part of the HTTP header, not a tenant name; remove it");
  }
  if (EqualsAnyIgnoreCase(entry.tenant_name, {"tenant", "name", "user", "api", "api_key"}) &&
      EqualsAnyIgnoreCase(entry.key, {"key", "keys", "keys:", "api_key", "api-key"})) {
    return InvalidArgument("this is a heading; remove it, or start it with #");
  }
  return absl::OkStatus();
}

absl::StatusOr<ApiKeyEntry> ParseKeyLine(const NumberedLine& line) {
  const std::vector<absl::string_view> fields =
      absl::StrSplit(line.text, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  if (fields.size() > 2 || fields.back().front() == '#') {
    return InvalidArgument("expected KEY or TENANT KEY; a comment needs a line of its own");
  }
  ApiKeyEntry entry = {.key = std::string(fields.back()), .line_number = line.line_number};
  RETURN_IF_ERROR(ValidateApiKey(entry.key));
  if (fields.size() == 2) {
    entry.tenant_name = std::string(fields.front());
    RETURN_IF_ERROR(ValidateNamedEntry(entry));
  }
  return entry;
}

absl::Status CheckEntriesAreConsistent(const std::vector<ApiKeyEntry>& entries) {
  absl::flat_hash_map<absl::string_view, const ApiKeyEntry*> entries_by_key;
  for (const ApiKeyEntry& entry : entries) {
    const ApiKeyEntry& first_entry = *entries_by_key.try_emplace(entry.key, &entry).first->second;
    if (first_entry.tenant_name != entry.tenant_name) {
      return InvalidArgument("lines %d and %d assign one key to two tenants",
                             first_entry.line_number, entry.line_number);
    }
  }
  for (const ApiKeyEntry& entry : entries) {
    if (const auto match = entries_by_key.find(entry.tenant_name); match != entries_by_key.end()) {
      return InvalidArgument("the tenant name on line %d is the key on line %d; names are logged",
                             entry.line_number, match->second->line_number);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateApiKey(absl::string_view key) { return ValidateFieldCharacters(key, "a key"); }

absl::StatusOr<std::vector<ApiKeyEntry>> ParseApiKeys(absl::string_view contents,
                                                      absl::string_view file_name) {
  if (absl::StrContains(contents, '\0')) {
    return InvalidArgument("%s is not encoded as UTF-8", file_name);
  }
  std::vector<ApiKeyEntry> entries;
  for (const NumberedLine& line : SplitNonBlankLines(contents)) {
    if (absl::StripLeadingAsciiWhitespace(line.text).front() == '#') continue;
    absl::StatusOr<ApiKeyEntry> entry = ParseKeyLine(line);
    if (!entry.ok()) {
      return WithContext(absl::StrCat(file_name, ", line ", line.line_number), entry.status());
    }
    entries.push_back(*std::move(entry));
  }
  if (entries.empty()) return InvalidArgument("%s has no keys", file_name);
  RETURN_IF_ERROR(WithContext(file_name, CheckEntriesAreConsistent(entries)));
  return entries;
}

absl::StatusOr<std::vector<ApiKeyEntry>> ReadApiKeyFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string contents, ReadFile(path));
  return ParseApiKeys(contents, path.string());
}

}  // namespace caravan
