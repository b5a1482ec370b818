#include "server/metrics/tenant_counters.h"

#include <utility>

namespace caravan {

void TenantCounters::SetNamedTenants(std::span<const TenantIdentity> tenants) {
  const std::shared_ptr<const CountersByLabel> previous_counters = GetCountersByLabel();
  auto counters_by_label = std::make_shared<CountersByLabel>();
  for (const TenantIdentity& tenant : tenants) {
    const auto entry = previous_counters->find(tenant.name);
    if (entry != previous_counters->end()) counters_by_label->insert(*entry);
  }
  absl::flat_hash_map<std::string, std::shared_ptr<TokenCounters>> counters_by_tenant_id;
  for (const TenantIdentity& tenant : tenants) {
    if (counters_by_label->size() < kMaxNamedTenants) {
      counters_by_label->try_emplace(tenant.name, std::make_shared<TokenCounters>());
    }
    const auto entry = counters_by_label->find(tenant.name);
    if (entry != counters_by_label->end()) counters_by_tenant_id[tenant.id] = entry->second;
  }
  counters_by_label->emplace(kOtherTenantsLabel, other_counters_);

  const absl::MutexLock lock(&mutex_);
  counters_by_label_ = std::move(counters_by_label);
  counters_by_tenant_id_.swap(counters_by_tenant_id);
}

std::shared_ptr<TokenCounters> TenantCounters::FindCounters(absl::string_view tenant_id) const {
  const absl::MutexLock lock(&mutex_);
  const auto entry = counters_by_tenant_id_.find(tenant_id);
  return entry == counters_by_tenant_id_.end() ? other_counters_ : entry->second;
}

std::shared_ptr<const TenantCounters::CountersByLabel> TenantCounters::GetCountersByLabel() const {
  const absl::MutexLock lock(&mutex_);
  return counters_by_label_;
}

}  // namespace caravan
