#pragma once

#include <openssl/types.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/http/event_loop.h"
#include "server/http/http_connection.h"
#include "server/http/http_exchange.h"
#include "server/transport/acceptor.h"

namespace caravan {

// An HTTP/1.1 server that multiplexes all of its connections on one thread.
class HttpListener {
 public:
  // Called on the accepting thread for each new connection. Returns its TLS context, which is null
  // for plaintext, or an error that closes the connection.
  using AcceptCallback = std::function<absl::StatusOr<std::shared_ptr<SSL_CTX>>(int connection_fd)>;

  HttpListener(const HttpLimits& limits, HttpExchangeFactory create_exchange);
  ~HttpListener() { Stop(absl::ZeroDuration()); }

  // Starts serving, and returns the bound address. Call it at most once. `max_fd_fraction` is as in
  // Acceptor::Start.
  absl::StatusOr<std::string> Listen(const std::string& address, double max_fd_fraction = 1,
                                     AcceptCallback on_accept = nullptr);

  // Waits up to `grace_period` for the open responses, closes every connection and joins the
  // threads. Wake-ups remain safe until destruction. Idempotent.
  void Stop(absl::Duration grace_period);

 private:
  EventLoop loop_;
  HttpConnectionPool pool_;
  Acceptor acceptor_;
};

}  // namespace caravan
