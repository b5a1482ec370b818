#include "server/http/http_exchange.h"

#include <utility>

namespace caravan {
namespace {

class SynchronousExchange final : public HttpExchange {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  explicit SynchronousExchange(Handler handler) : handler_(std::move(handler)) {}

  void HandleHead(const HttpRequestHead& head, const HttpPeer& /*peer*/) override {
    request_ = {.method = head.method, .path = head.path};
  }
  void HandleBodyBytes(absl::string_view bytes) override {
    request_.body.append(bytes.data(), bytes.size());
  }
  void HandleRequestEnd() override { response_ = handler_(request_); }
  void HandleRequestError(const HttpError& error) override {
    response_ = {.status_code = error.status_code, .body = error.message + "\n"};
  }

  std::optional<HttpResponsePart> PollResponse() override {
    if (!response_) return std::nullopt;
    return HttpResponsePart{.status_code = response_->status_code,
                            .headers = {{"Content-Type", response_->content_type}},
                            .body = std::move(response_->body)};
  }

  void HandleDisconnect(bool /*has_stalled*/) override {}

 private:
  const Handler handler_;
  HttpRequest request_;
  std::optional<HttpResponse> response_;
};

}  // namespace

HttpExchangeFactory CreateSynchronousExchangeFactory(
    std::function<HttpResponse(const HttpRequest&)> handler) {
  return
      [handler = std::move(handler)](EventLoop& /*loop*/, const std::function<void()>& /*wake*/) {
        return std::make_shared<SynchronousExchange>(handler);
      };
}

}  // namespace caravan
