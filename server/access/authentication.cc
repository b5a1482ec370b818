#include "server/access/authentication.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/sha256.h"
#include "base/status.h"
#include "server/access/client_certificates.h"

namespace caravan {
namespace {

constexpr int kMaxCachedCertificates = 16384;

absl::StatusOr<TenantIdentity> AuthenticateKey(absl::string_view authorization_header,
                                               const ApiKeyTable& api_keys) {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization_header, kScheme)) {
    return absl::UnauthenticatedError(
        "this port requires an API key in the header `authorization: Bearer KEY`");
  }
  const TenantIdentity* const tenant =
      api_keys.FindTenant(absl::StripAsciiWhitespace(authorization_header.substr(kScheme.size())));
  if (tenant == nullptr)
    return absl::UnauthenticatedError("the API key is not valid for this port");
  return *tenant;
}

}  // namespace

// The credentials between two reloads.
struct Authenticator::Snapshot {
  absl::StatusOr<TenantIdentity> AuthenticateCertificate(const PeerCredentials& credentials) const {
    const std::string digest = ComputeSha256Hex(credentials.certificate_pem);
    {
      const absl::MutexLock lock(&cache_mutex);
      const auto entry = tenants_by_certificate_digest.find(digest);
      if (entry != tenants_by_certificate_digest.end()) return entry->second;
    }
    if (has_ca_changed) {
      RETURN_IF_ERROR(VerifyCertificateChain(
          credentials.certificate_pem, credentials.intermediates_pem, security.client_ca_pem));
    }
    ASSIGN_OR_RETURN(TenantIdentity tenant,
                     GetCertificateTenant(security.port_name, credentials.certificate_pem));
    const absl::MutexLock lock(&cache_mutex);
    if (tenants_by_certificate_digest.size() == kMaxCachedCertificates) {
      tenants_by_certificate_digest.clear();
    }
    tenants_by_certificate_digest[digest] = tenant;
    return tenant;
  }

  const PortSecurity security;
  // If set, a connection's handshake may have trusted a CA that `security` does not.
  const bool has_ca_changed;

  // Parsing a certificate takes far longer than the rest of a call's admission.
  mutable absl::Mutex cache_mutex;
  mutable absl::flat_hash_map<std::string, TenantIdentity> tenants_by_certificate_digest
      ABSL_GUARDED_BY(cache_mutex);
};

Authenticator::Authenticator(PortSecurity security)
    : requires_certificate_(!security.client_ca_pem.empty()),
      snapshot_(new Snapshot{.security = std::move(security), .has_ca_changed = false}) {}

absl::StatusOr<TenantIdentity> Authenticator::AuthenticateTenant(
    const PeerCredentials& credentials) const {
  const std::shared_ptr<const Snapshot> snapshot = GetSnapshot();
  TenantIdentity tenant;
  if (requires_certificate_) {
    ASSIGN_OR_RETURN(tenant, snapshot->AuthenticateCertificate(credentials));
  }
  if (snapshot->security.api_keys.empty()) return tenant;
  return AuthenticateKey(credentials.authorization_header, snapshot->security.api_keys);
}

void Authenticator::ReplaceCredentials(PortSecurity security) {
  std::shared_ptr<const Snapshot> previous_snapshot;  // Destroyed outside the lock.
  const absl::MutexLock lock(&mutex_);
  const bool has_ca_changed =
      snapshot_->has_ca_changed || snapshot_->security.client_ca_pem != security.client_ca_pem;
  previous_snapshot = std::move(snapshot_);
  snapshot_ = std::make_shared<Snapshot>(std::move(security), has_ca_changed);
}

std::shared_ptr<const PortSecurity> Authenticator::GetSecurity() const {
  const std::shared_ptr<const Snapshot> snapshot = GetSnapshot();
  return {snapshot, &snapshot->security};
}

std::shared_ptr<const Authenticator::Snapshot> Authenticator::GetSnapshot() const {
  const absl::MutexLock lock(&mutex_);
  return snapshot_;
}

}  // namespace caravan
