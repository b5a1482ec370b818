#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/access/browser_policy.h"
#include "server/api/openai/service.h"
#include "server/http/http_listener.h"
#include "server/transport/call_policy.h"
#include "server/transport/tenant_task_pool.h"

namespace caravan {

// Serves the OpenAI API over HTTP.
class OpenAiPort {
 public:
  // The arguments must outlive the port.
  OpenAiPort(CallPolicy& policy, const OpenAiService& service);

  // Waits up to 1 s for open calls to send their status. The engine must have stopped.
  ~OpenAiPort();

  // Returns the bound address.
  absl::StatusOr<std::string> Listen(const std::string& address);

 private:
  absl::StatusOr<std::shared_ptr<SSL_CTX>> PrepareConnection(int connection_fd);

  CallPolicy& policy_;
  const OpenAiService& service_;
  const BrowserPolicy browser_policy_;

  // Accessed only by the accepting thread.
  std::shared_ptr<const PortSecurity> tls_context_source_;
  std::shared_ptr<SSL_CTX> tls_context_;

  HttpListener listener_;
  TenantTaskPool task_pool_;  // Destroyed first, because its tasks post to the listener's loop.
};

}  // namespace caravan
