#pragma once

// The interface between HttpListener and an application.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "server/http/event_loop.h"
#include "server/http/http_message.h"
#include "server/http/stream_socket.h"

namespace caravan {

// The properties of a request's connection.
struct HttpPeer {
  std::string address;  // In the format of GetPeerAddress.
  ClientCertificates certificates;
};

struct HttpResponsePart {
  enum class Position : uint8_t {
    kNotLast,
    kLast,
    kTruncated,  // Closes the connection, so that the client detects an incomplete response.
  };

  // Used only in the first part. The connection adds the framing headers.
  int status_code = 200;
  HttpHeaders headers;

  std::string body;
  Position position = Position::kLast;
};

// One request and its response. Every method runs on the listener's thread, and must not block.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;

  // The next three methods are called in order, until the response starts. A HEAD request
  // arrives as GET.
  virtual void HandleHead(const HttpRequestHead& head, const HttpPeer& peer) = 0;
  virtual void HandleBodyBytes(absl::string_view bytes) = 0;
  virtual void HandleRequestEnd() = 0;

  // The request is malformed, too large, or too slow (408). May precede HandleHead. PollResponse
  // must then return a response.
  virtual void HandleRequestError(const HttpError& error) = 0;

  // Called after each event above, each wake-up and each completed write. It may respond before the
  // request ends.
  virtual std::optional<HttpResponsePart> PollResponse() = 0;

  // The connection closed before the last part was written.
  virtual void HandleDisconnect(bool has_stalled) = 0;
};

// `wake` schedules a call to PollResponse. It is thread-safe and valid while `loop` exists.
using HttpExchangeFactory =
    std::function<std::shared_ptr<HttpExchange>(EventLoop& loop, std::function<void()> wake)>;

struct HttpRequest {
  std::string method;
  std::string path;
  std::string body;
};

struct HttpResponse {
  int status_code = 200;
  std::string content_type = "text/plain; charset=utf-8";
  std::string body;
};

// Adapts a `handler` that responds immediately, on the listener's thread.
HttpExchangeFactory CreateSynchronousExchangeFactory(
    std::function<HttpResponse(const HttpRequest&)> handler);

}  // namespace caravan
