#include "server/http/http_listener.h"

#include <unistd.h>

#include <utility>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/status.h"

namespace caravan {

HttpListener::HttpListener(const HttpLimits& limits, HttpExchangeFactory create_exchange)
    : pool_{.limits = limits, .create_exchange = std::move(create_exchange)} {}

absl::StatusOr<std::string> HttpListener::Listen(const std::string& address, double max_fd_fraction,
                                                 AcceptCallback on_accept) {
  ASSIGN_OR_RETURN(std::string bound_address, acceptor_.Listen(address));
  acceptor_.Start(max_fd_fraction, [this, on_accept = std::move(on_accept)](int /*listener_fd*/,
                                                                            int connection_fd) {
    const absl::StatusOr<std::shared_ptr<SSL_CTX>> tls_context =
        on_accept ? on_accept(connection_fd) : std::shared_ptr<SSL_CTX>();
    if (!tls_context.ok()) {
      close(connection_fd);
      return;
    }
    loop_.PostCallback([this, connection = std::make_shared<HttpConnection>(
                                  loop_, pool_, connection_fd, tls_context->get())] {
      if (std::ssize(pool_.open_connections) == pool_.limits.max_connections) {
        pool_.open_connections.front()->Close();
      }
      connection->Start();
    });
  });
  return bound_address;
}

void HttpListener::Stop(absl::Duration grace_period) {
  acceptor_.Stop();
  const absl::Time deadline = GetMonotonicTime() + grace_period;
  while (pool_.num_open_exchanges > 0 && GetMonotonicTime() < deadline) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  loop_.Stop();
  while (!pool_.open_connections.empty()) pool_.open_connections.front()->Close();
}

}  // namespace caravan
