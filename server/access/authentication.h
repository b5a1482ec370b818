#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "server/access/security.h"
#include "server/access/tenant_identity.h"

namespace caravan {

// The credentials that a transport extracts from a call. An absent credential is empty.
struct PeerCredentials {
  absl::string_view authorization_header;
  absl::string_view certificate_pem;    // The TLS handshake has already verified it.
  absl::string_view intermediates_pem;  // The other certificates that the client presented.
};

// Stores one port's current credentials, and identifies the tenant of each call. Thread-safe.
class Authenticator {
 public:
  explicit Authenticator(PortSecurity security = {});

  // Returns the tenant of the API key if the port has keys, and otherwise that of the client
  // certificate. A port that requires neither has one anonymous tenant. Errors are UNAUTHENTICATED.
  absl::StatusOr<TenantIdentity> AuthenticateTenant(const PeerCredentials& credentials) const;

  // Applies to every later call, also on existing connections. `security` must require the same
  // kinds of credential as before.
  void ReplaceCredentials(PortSecurity security);

  // The result is not affected by ReplaceCredentials.
  std::shared_ptr<const PortSecurity> GetSecurity() const;

  bool requires_certificate() const { return requires_certificate_; }

 private:
  struct Snapshot;

  std::shared_ptr<const Snapshot> GetSnapshot() const;

  const bool requires_certificate_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Snapshot> snapshot_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace caravan
