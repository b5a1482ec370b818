#include "kvcache/salt.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace caravan {
namespace {

constexpr char kSaltTenantTerminator[] = "\xFF";
constexpr char kSaltAdapterPrefix[] = "\xFD";
constexpr char kSaltRopeLengthPrefix[] = "\xFE";

}  // namespace

std::string BuildSalt(absl::string_view tenant, absl::string_view cache_salt) {
  return absl::StrCat(tenant, tenant.empty() ? "" : kSaltTenantTerminator, cache_salt);
}

void AppendAdapterToSalt(absl::string_view name, absl::string_view digest, std::string& salt) {
  absl::StrAppend(&salt, kSaltAdapterPrefix, name, kSaltAdapterPrefix, digest);
}

void AppendRopeLengthToSalt(int min_length, std::string& salt) {
  absl::StrAppend(&salt, kSaltRopeLengthPrefix, min_length);
}

ParsedSalt ParseSalt(absl::string_view salt) {
  salt.remove_prefix(salt.rfind(kSaltTenantTerminator) + 1);  // npos + 1 is 0.
  const size_t rope_length_offset = salt.find(kSaltRopeLengthPrefix);
  return {.without_tenant = salt,
          .cache_salt = salt.substr(0, std::min(salt.find(kSaltAdapterPrefix), rope_length_offset)),
          .has_rope_length = rope_length_offset != absl::string_view::npos};
}

}  // namespace caravan
