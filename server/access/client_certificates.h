#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/access/tenant_identity.h"

namespace caravan {

// Returns the tenant of a client certificate. It depends on the subject and the public key, so it
// survives a renewal with the same key, and two clients with one subject remain separate tenants.
// Errors are UNAUTHENTICATED.
absl::StatusOr<TenantIdentity> GetCertificateTenant(absl::string_view port_name,
                                                    absl::string_view certificate_pem);

// UNAUTHENTICATED unless the certificate chains to a CA in `ca_pem`. It ignores validity periods,
// which the TLS handshake has checked.
absl::Status VerifyCertificateChain(absl::string_view certificate_pem,
                                    absl::string_view intermediates_pem, absl::string_view ca_pem);

}  // namespace caravan
