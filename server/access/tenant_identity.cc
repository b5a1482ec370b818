#include "server/access/tenant_identity.h"

#include "absl/strings/str_cat.h"
#include "base/sha256.h"

namespace caravan {

TenantIdentity MakeNamedTenant(absl::string_view port_name, absl::string_view name) {
  return {.id = absl::StrCat(port_name, " ", name), .name = std::string(name), .is_named = true};
}

TenantIdentity MakeUnnamedTenant(absl::string_view port_name, absl::string_view name_prefix,
                                 absl::string_view credential) {
  constexpr int kNumDigestDigits = 16;
  // The domain separator keeps this unrelated to digests of the same key in other systems.
  const std::string digest = ComputeSha256Hex(absl::StrCat("caravan tenant ", credential));
  TenantIdentity tenant =
      MakeNamedTenant(port_name, absl::StrCat(name_prefix, digest.substr(0, kNumDigestDigits)));
  tenant.is_named = false;
  return tenant;
}

}  // namespace caravan
