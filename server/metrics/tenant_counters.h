#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "server/access/tenant_identity.h"

namespace caravan {

struct TokenCounters {
  std::atomic<int64_t> num_prompt_tokens = 0;
  std::atomic<int64_t> num_cached_prompt_tokens = 0;
  std::atomic<int64_t> num_generated_tokens = 0;
};

// Token counters by the value of the `tenant` label. Only the keys files create labels, so no
// caller can raise the cardinality. Thread-safe.
class TenantCounters {
 public:
  using CountersByLabel = std::map<std::string, std::shared_ptr<TokenCounters>>;

  static constexpr int kMaxNamedTenants = 1000;
  // For tenants without a label of their own. A tenant's name cannot contain a space.
  static constexpr const char* kOtherTenantsLabel = "(all others)";

  TenantCounters() { SetNamedTenants({}); }

  // Labels up to kMaxNamedTenants of `tenants` with their names. An already labeled tenant
  // keeps its label and counters. The labels of tenants not in `tenants` are removed.
  void SetNamedTenants(std::span<const TenantIdentity> tenants);

  // Never returns null.
  std::shared_ptr<TokenCounters> FindCounters(absl::string_view tenant_id) const;

  std::shared_ptr<const CountersByLabel> GetCountersByLabel() const;

 private:
  const std::shared_ptr<TokenCounters> other_counters_ = std::make_shared<TokenCounters>();

  mutable absl::Mutex mutex_;
  std::shared_ptr<const CountersByLabel> counters_by_label_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<CountersByLabel>();
  absl::flat_hash_map<std::string, std::shared_ptr<TokenCounters>> counters_by_tenant_id_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace caravan
