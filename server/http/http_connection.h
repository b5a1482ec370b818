#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "server/http/event_loop.h"
#include "server/http/http_exchange.h"
#include "server/http/http_message.h"
#include "server/http/stream_socket.h"

namespace caravan {

struct HttpLimits {
  // At this limit, a new connection evicts the least recently used connection, so idle
  // connections cannot block a client.
  int max_connections = 256;
  int max_header_bytes = 16 << 10;
  int64_t max_body_bytes = 0;

  // Until a request's head has arrived, for the first request and for each later one.
  absl::Duration first_request_timeout = absl::Seconds(90);
  absl::Duration idle_timeout = absl::Seconds(90);
  absl::Duration body_timeout = absl::Seconds(90);
  absl::Duration write_timeout = absl::Seconds(90);  // For each part of a response.
};

class HttpConnection;

// The state that the connections of one listener share.
struct HttpConnectionPool {
  const HttpLimits limits;
  const HttpExchangeFactory create_exchange;
  // Ordered by each connection's last request time, or by its accept time if it has no request.
  std::list<std::shared_ptr<HttpConnection>> open_connections;
  std::atomic<int> num_open_exchanges = 0;
};

// The state machine of one HTTP/1.1 connection. It reads while it responds, and so detects a
// disconnect immediately. Use it only on the thread of its loop.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  // Takes ownership of `fd`. `tls_context` may be null.
  HttpConnection(EventLoop& loop, HttpConnectionPool& pool, int fd, SSL_CTX* tls_context);

  // Adds the connection to its pool, and starts reading.
  void Start();
  // Removes the connection from its pool. Idempotent.
  void Close(bool has_stalled = false);

 private:
  enum class State { kReadingHead, kReadingBody, kResponding, kLingering, kClosed };

  struct RequestState {
    std::shared_ptr<HttpExchange> exchange;
    bool is_head_method = false;
    bool is_http_1_0 = false;
    bool keep_alive = false;
    bool expects_continue = false;
    bool has_started_response = false;
    bool is_chunked_response = false;
    bool has_last_part = false;
  };

  void WaitForRequest(absl::Duration timeout);
  void WaitForInput();
  void ReadInput();
  void ParseInput();
  void StartExchange();
  void DeliverHead();
  void RejectRequest(const HttpError& error);

  std::function<void()> CreateWaker();
  void PollExchange();
  void AppendResponseHead(HttpResponsePart& part);
  void AppendResponsePart(HttpResponsePart part);
  // Returns true if output_ is written and the response has more parts.
  bool FlushOutput();
  void FinishResponse();
  void ReleaseExchange();

  EventLoop& loop_;
  HttpConnectionPool& pool_;
  EventLoop::Watcher watcher_;
  StreamSocket socket_;
  std::list<std::shared_ptr<HttpConnection>>::iterator pool_position_;
  const std::string peer_address_;
  std::function<void()> wake_;

  State state_ = State::kReadingHead;
  std::optional<HttpRequestParser> parser_;
  RequestState request_;

  std::string input_;  // Received and not yet parsed.
  bool is_waiting_for_input_ = false;
  std::string output_;
  size_t num_written_bytes_ = 0;  // Of output_.
  bool is_write_blocked_ = false;
};

}  // namespace caravan
