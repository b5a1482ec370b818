#include "server/http/openai_port.h"

#include <limits>
#include <utility>

#include "server/http/openai_call.h"
#include "server/limits.h"

namespace caravan {
namespace {

HttpLimits GetOpenAiPortLimits(const CallPolicy& policy) {
  return {.max_connections = std::numeric_limits<int>::max(),  // `policy` sets the limit.
          .max_body_bytes = kMaxMessageBytes,
          .first_request_timeout = CallPolicy::kHandshakeTimeout,
          // Longer than the idle timeouts of common clients and load balancers, which could
          // otherwise send a request on a connection that the server is closing.
          .idle_timeout = absl::Seconds(620),
          .body_timeout = policy.upload_timeout(),
          .write_timeout = policy.stall_timeout()};
}

}  // namespace

OpenAiPort::OpenAiPort(CallPolicy& policy, const OpenAiService& service)
    : policy_(policy),
      service_(service),
      browser_policy_(policy.options().security, policy.options().listen.http),
      listener_(GetOpenAiPortLimits(policy), [this](EventLoop& loop, Waker wake) {
        return std::make_shared<OpenAiCall>(
            OpenAiCall::Dependencies{policy_, browser_policy_, service_, task_pool_, loop},
            std::move(wake));
      }) {}

OpenAiPort::~OpenAiPort() { listener_.Stop(absl::Seconds(1)); }

absl::StatusOr<std::string> OpenAiPort::Listen(const std::string& address) {
  return listener_.Listen(address, policy_.max_fd_fraction(),
                          std::bind_front(&OpenAiPort::PrepareConnection, this));
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> OpenAiPort::PrepareConnection(int connection_fd) {
  policy_.RegisterConnection(connection_fd);
  const std::shared_ptr<const PortSecurity> security = policy_.authenticator().GetSecurity();
  if (!security->tls_identity) return std::shared_ptr<SSL_CTX>();
  if (security != tls_context_source_ || tls_context_ == nullptr) {
    tls_context_ = CreateTlsServerContext(*security->tls_identity, security->client_ca_pem);
    tls_context_source_ = security;
  }
  if (tls_context_ == nullptr) return absl::InternalError("OpenSSL cannot create a TLS context");
  return tls_context_;
}

}  // namespace caravan
