#include "server/access/api_key_table.h"

#include <openssl/sha.h>

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"

namespace caravan {

ApiKeyTable::ApiKeyTable(absl::string_view port_name, const std::vector<ApiKeyEntry>& entries) {
  for (const ApiKeyEntry& entry : entries) {
    tenants_by_digest_[ComputeSaltedDigest(entry.key)] =
        entry.tenant_name.empty() ? MakeUnnamedTenant(port_name, kKeyTenantPrefix, entry.key)
                                  : MakeNamedTenant(port_name, entry.tenant_name);
  }
}

const TenantIdentity* ApiKeyTable::FindTenant(absl::string_view key) const {
  const auto entry = tenants_by_digest_.find(ComputeSaltedDigest(key));
  return entry == tenants_by_digest_.end() ? nullptr : &entry->second;
}

std::vector<TenantIdentity> ApiKeyTable::ListNamedTenants() const {
  std::vector<TenantIdentity> tenants;
  for (const auto& [digest, tenant] : tenants_by_digest_) {
    if (tenant.is_named) tenants.push_back(tenant);
  }
  std::ranges::sort(tenants, {}, &TenantIdentity::name);
  tenants.erase(std::ranges::unique(tenants).begin(), tenants.end());
  return tenants;
}

ApiKeyTable::Digest ApiKeyTable::ComputeSaltedDigest(absl::string_view key) {
  static const auto salt = [] {
    std::array<char, 16> bytes;
    std::random_device random_device;
    for (char& byte : bytes) byte = static_cast<char>(random_device());
    return bytes;
  }();
  const std::string input = absl::StrCat(absl::string_view(salt.data(), salt.size()), key);
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(input.data()), input.size(), digest.data());
  return digest;
}

}  // namespace caravan
