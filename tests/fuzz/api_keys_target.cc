// The keys file's parser, and the table that is built from its result.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/access/api_key_table.h"
#include "server/access/api_keys.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

void FuzzApiKeys(absl::string_view input) {
  const absl::StatusOr<std::vector<ApiKeyEntry>> entries = ParseApiKeys(input, "keys");
  if (!entries.ok()) return CheckOrAbort(absl::IsInvalidArgument(entries.status()));

  // The same entries, in reverse order and with other whitespace, must give the same tenants.
  std::string reversed_text;
  for (const ApiKeyEntry& entry : *entries) {
    reversed_text = absl::StrCat(entry.tenant_name, "\t", entry.key, "\r\n", reversed_text);
  }
  const ApiKeyTable table("client", *entries);
  const ApiKeyTable reversed_table("client", ParseApiKeys(reversed_text, "keys").value());
  for (const ApiKeyEntry& entry : *entries) {
    const TenantIdentity* const tenant = table.FindTenant(entry.key);
    CheckOrAbort(tenant != nullptr && *tenant == *reversed_table.FindTenant(entry.key));
    CheckOrAbort(tenant->is_named ? tenant->name == entry.tenant_name : entry.tenant_name.empty());
    CheckOrAbort(table.FindTenant(entry.tenant_name) == nullptr);
  }
}

std::vector<std::string> MakeApiKeysSeeds() {
  return {"one\ntwo\n", "\xEF\xBB\xBF# Tenants\r\nalice one\r\nalice\ttwo\r\n\r\n  three \r\n",
          "alice one\rbob two\r"};
}

}  // namespace

FuzzTarget MakeApiKeysTarget() { return {FuzzApiKeys, MakeApiKeysSeeds}; }

}  // namespace caravan
