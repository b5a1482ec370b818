#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

// The tenant of an authenticated call. Both strings are printable ASCII, contain no key, and are
// the same after a reload or a restart. The default value is the single tenant of a port without
// credentials.
struct TenantIdentity {
  bool operator==(const TenantIdentity&) const = default;

  // Scopes quotas, scheduling and cached blocks. It is the port's name, a space and `name`, so two
  // ports with credentials share no tenant.
  std::string id;
  // For logs: the TENANT of a keys line, "key:DIGEST" or "cert:COMMON_NAME:DIGEST".
  std::string name = "anonymous";
  bool is_named = false;  // True if `name` is from a keys file. Only such names label metrics.
};

// The tenant of a `TENANT KEY` line.
TenantIdentity MakeNamedTenant(absl::string_view port_name, absl::string_view name);

// The tenant whose name is `name_prefix` and a 64-bit digest of `credential`.
TenantIdentity MakeUnnamedTenant(absl::string_view port_name, absl::string_view name_prefix,
                                 absl::string_view credential);

}  // namespace caravan
