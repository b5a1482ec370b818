#include "server/metrics/tenant_counters.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

int64_t GetGeneratedTokenCount(const TenantCounters& counters, const std::string& label) {
  return counters.GetCountersByLabel()->at(label)->num_generated_tokens;
}

TEST(TenantCountersTest, TenantWithoutALabelIsCountedUnderTheOtherTenantsLabel) {
  TenantCounters counters;
  counters.SetNamedTenants(std::vector{MakeNamedTenant("client", "alice")});
  counters.FindCounters("client alice")->num_generated_tokens += 1;
  counters.FindCounters("client key:0123")->num_generated_tokens += 2;
  counters.FindCounters("")->num_generated_tokens += 4;
  EXPECT_EQ(counters.GetCountersByLabel()->size(), 2);
  EXPECT_EQ(GetGeneratedTokenCount(counters, "alice"), 1);
  EXPECT_EQ(GetGeneratedTokenCount(counters, TenantCounters::kOtherTenantsLabel), 6);
}

TEST(TenantCountersTest, ReloadKeepsCountsRemovesLabelsAndBoundsTheirNumber) {
  TenantCounters counters;
  counters.SetNamedTenants(
      std::vector{MakeNamedTenant("client", "removed"), MakeNamedTenant("client", "retained")});
  counters.FindCounters("client retained")->num_generated_tokens += 5;

  std::vector<TenantIdentity> tenants(2 * TenantCounters::kMaxNamedTenants);
  for (int i = 0; i < tenants.size(); ++i) tenants[i] = MakeNamedTenant("client", absl::StrCat(i));
  tenants.push_back(MakeNamedTenant("client", "retained"));
  counters.SetNamedTenants(tenants);
  for (const TenantIdentity& tenant : tenants) {
    ++counters.FindCounters(tenant.id)->num_generated_tokens;
  }
  EXPECT_EQ(counters.GetCountersByLabel()->size(), TenantCounters::kMaxNamedTenants + 1);
  EXPECT_FALSE(counters.GetCountersByLabel()->contains("removed"));
  EXPECT_EQ(GetGeneratedTokenCount(counters, "retained"), 6);
  EXPECT_EQ(GetGeneratedTokenCount(counters, TenantCounters::kOtherTenantsLabel),
            tenants.size() - TenantCounters::kMaxNamedTenants);
}

}  // namespace
}  // namespace caravan
