#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "server/access/api_keys.h"
#include "server/access/tenant_identity.h"

namespace caravan {

// Maps one port's keys to their tenants in constant time.
//
// It stores only digests, salted with a secret of the process. The probes and comparisons of a
// lookup depend on the digest alone, so their timing is unrelated to the similarity of two keys.
class ApiKeyTable {
 public:
  ApiKeyTable() = default;
  ApiKeyTable(absl::string_view port_name, const std::vector<ApiKeyEntry>& entries);

  bool empty() const { return tenants_by_digest_.empty(); }
  int num_keys() const { return static_cast<int>(tenants_by_digest_.size()); }

  // Returns null for an unknown key.
  const TenantIdentity* FindTenant(absl::string_view key) const;

  // Returns each named tenant once, in order of name.
  std::vector<TenantIdentity> ListNamedTenants() const;

 private:
  using Digest = std::array<uint8_t, 32>;

  static Digest ComputeSaltedDigest(absl::string_view key);

  absl::flat_hash_map<Digest, TenantIdentity> tenants_by_digest_;
};

}  // namespace caravan
