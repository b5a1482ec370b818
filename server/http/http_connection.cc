#include "server/http/http_connection.h"

#include <array>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/transport/socket_info.h"

namespace caravan {
namespace {

// Closing a socket that has unread input resets it, which can discard the response at a client that
// is still sending. The connection therefore discards input for up to this long first.
constexpr absl::Duration kLingerDuration = absl::Seconds(10);

// The number of response parts that a connection writes before other connections run.
constexpr int kMaxConsecutiveParts = 2;

}  // namespace

HttpConnection::HttpConnection(EventLoop& loop, HttpConnectionPool& pool, int fd,
                               SSL_CTX* tls_context)
    : loop_(loop),
      pool_(pool),
      watcher_(loop, fd),
      socket_(fd, tls_context),
      peer_address_(GetPeerAddress(fd)) {}

void HttpConnection::Start() {
  pool_position_ = pool_.open_connections.insert(pool_.open_connections.end(), shared_from_this());
  wake_ = CreateWaker();
  WaitForRequest(pool_.limits.first_request_timeout);
}

void HttpConnection::Close(bool has_stalled) {
  if (std::exchange(state_, State::kClosed) == State::kClosed) return;
  const std::shared_ptr<HttpConnection> self = shared_from_this();
  if (request_.exchange != nullptr) request_.exchange->HandleDisconnect(has_stalled);
  ReleaseExchange();
  watcher_.Close();
  pool_.open_connections.erase(pool_position_);
}

// --- Receiving a request

void HttpConnection::WaitForRequest(absl::Duration timeout) {
  state_ = State::kReadingHead;
  request_ = {};
  parser_.emplace(pool_.limits.max_header_bytes, pool_.limits.max_body_bytes);
  watcher_.SetTimer(timeout, [self = shared_from_this()] { self->Close(); });
  if (input_.empty()) return WaitForInput();
  loop_.PostCallback([self = shared_from_this()] {
    self->ParseInput();
    self->WaitForInput();
  });
}

void HttpConnection::WaitForInput() {
  // Only pipelined requests fill input_, because the parser rejects an incomplete head of this
  // size.
  const bool is_input_full = std::ssize(input_) > pool_.limits.max_header_bytes;
  if (state_ == State::kClosed || is_input_full) return;
  if (std::exchange(is_waiting_for_input_, true)) return;
  watcher_.WaitUntilReadable([self = shared_from_this()] { self->ReadInput(); });
}

void HttpConnection::ReadInput() {
  using enum StreamSocket::Status;
  std::array<char, StreamSocket::kReadBufferBytes> buffer;
  const auto [status, num_bytes] = socket_.ReadBytes(buffer);
  if (status == kClosed || status == kTimedOut) return Close(/*has_stalled=*/status == kTimedOut);
  if (status == kWaitForWrite) {
    return watcher_.WaitUntilWritable([self = shared_from_this()] { self->ReadInput(); });
  }
  is_waiting_for_input_ = false;
  if (state_ < State::kResponding || request_.keep_alive) input_.append(buffer.data(), num_bytes);
  ParseInput();
  WaitForInput();
}

void HttpConnection::ParseInput() {
  if (state_ >= State::kResponding) return;
  std::string body_bytes;
  input_.erase(0, parser_->ParseBytes(input_, body_bytes));
  input_.shrink_to_fit();
  if (state_ == State::kReadingHead && parser_->has_head()) DeliverHead();
  if (parser_->error()) return RejectRequest(*parser_->error());
  if (state_ == State::kReadingHead) return;

  if (!body_bytes.empty()) request_.exchange->HandleBodyBytes(body_bytes);
  if (parser_->is_done()) {
    state_ = State::kResponding;
    if (!is_write_blocked_) watcher_.CancelTimer();
    request_.exchange->HandleRequestEnd();
  }
  PollExchange();
  if (state_ == State::kReadingBody && std::exchange(request_.expects_continue, false)) {
    output_ = "HTTP/1.1 100 Continue\r\n\r\n";
    FlushOutput();
  }
}

void HttpConnection::StartExchange() {
  pool_.open_connections.splice(pool_.open_connections.end(), pool_.open_connections,
                                pool_position_);
  ++pool_.num_open_exchanges;
  request_.exchange = pool_.create_exchange(loop_, wake_);
}

void HttpConnection::DeliverHead() {
  HttpRequestHead head = parser_->TakeHead();
  request_ = {
      .is_head_method = head.method == "HEAD",
      .is_http_1_0 = head.is_http_1_0,
      .keep_alive = head.keep_alive && !head.is_http_1_0,
      .expects_continue =
          !head.is_http_1_0 && absl::EqualsIgnoreCase(head.FindHeader("expect"), "100-continue")};
  if (request_.is_head_method) head.method = "GET";
  state_ = State::kReadingBody;
  if (!parser_->is_done()) {
    watcher_.SetTimer(pool_.limits.body_timeout, [self = shared_from_this()] {
      self->RejectRequest(
          {408, absl::StrCat("the request's body did not arrive within ",
                             absl::FormatDuration(self->pool_.limits.body_timeout))});
    });
  }
  StartExchange();
  request_.exchange->HandleHead(head, {peer_address_, socket_.GetClientCertificates()});
}

void HttpConnection::RejectRequest(const HttpError& error) {
  if (request_.exchange == nullptr) StartExchange();
  request_.exchange->HandleRequestError(error);
  PollExchange();
}

// --- Sending the response

// Wake-ups that arrive before the poll runs are coalesced into one poll.
std::function<void()> HttpConnection::CreateWaker() {
  struct WakeState {
    const std::weak_ptr<HttpConnection> connection;
    std::atomic<bool> is_pending = false;
  };
  return [&loop = loop_, state = std::make_shared<WakeState>(weak_from_this())] {
    if (state->is_pending.exchange(true)) return;
    loop.PostCallback([state] {
      state->is_pending.exchange(false);
      if (const auto connection = state->connection.lock()) connection->PollExchange();
    });
  };
}

void HttpConnection::PollExchange() {
  if (request_.exchange == nullptr || is_write_blocked_) return;
  for (int i = 0; i < kMaxConsecutiveParts; ++i) {
    std::optional<HttpResponsePart> part = request_.exchange->PollResponse();
    if (!part) return;
    if (part->position == HttpResponsePart::Position::kTruncated) return Close();
    AppendResponsePart(*std::move(part));
    if (!FlushOutput()) return;
  }
  wake_();
}

void HttpConnection::AppendResponseHead(HttpResponsePart& part) {
  if (state_ != State::kResponding) {  // The rest of the request is never parsed.
    state_ = State::kResponding;
    request_.keep_alive = false;
    watcher_.CancelTimer();
  }
  if (part.position == HttpResponsePart::Position::kLast) {
    part.headers.emplace_back("Content-Length", absl::StrCat(part.body.size()));
  } else if (!request_.is_http_1_0) {
    request_.is_chunked_response = true;
    part.headers.emplace_back("Transfer-Encoding", "chunked");
  }
  if (!request_.keep_alive) part.headers.emplace_back("Connection", "close");
  output_ = FormatResponseHead(part.status_code, part.headers);
}

void HttpConnection::AppendResponsePart(HttpResponsePart part) {
  if (!std::exchange(request_.has_started_response, true)) AppendResponseHead(part);
  request_.has_last_part = part.position == HttpResponsePart::Position::kLast;
  if (request_.is_head_method) return;
  if (!request_.is_chunked_response) return absl::StrAppend(&output_, part.body);
  if (!part.body.empty()) {
    absl::StrAppend(&output_, absl::Hex(part.body.size()), "\r\n", part.body, "\r\n");
  }
  if (request_.has_last_part) output_ += "0\r\n\r\n";
}

bool HttpConnection::FlushOutput() {
  using enum StreamSocket::Status;
  while (num_written_bytes_ < output_.size()) {
    const auto [status, num_bytes] =
        socket_.WriteBytes(absl::string_view(output_).substr(num_written_bytes_));
    num_written_bytes_ += num_bytes;
    if (status == kOk) continue;
    // A write never waits for a read, because TLS renegotiation is disabled.
    if (status != kWaitForWrite) {
      Close(/*has_stalled=*/status == kTimedOut);
      return false;
    }
    if (!std::exchange(is_write_blocked_, true)) {
      watcher_.SetTimer(pool_.limits.write_timeout,
                        [self = shared_from_this()] { self->Close(/*has_stalled=*/true); });
    }
    watcher_.WaitUntilWritable([self = shared_from_this()] {
      if (self->FlushOutput()) self->PollExchange();
    });
    return false;
  }
  std::string().swap(output_);
  num_written_bytes_ = 0;
  // After a blocked "100 Continue", the timer continues as the timeout of the body.
  if (std::exchange(is_write_blocked_, false) && state_ == State::kResponding) {
    watcher_.CancelTimer();
  }
  if (!request_.has_last_part) return true;
  FinishResponse();
  return false;
}

void HttpConnection::FinishResponse() {
  ReleaseExchange();
  if (request_.keep_alive) return WaitForRequest(pool_.limits.idle_timeout);
  state_ = State::kLingering;
  std::string().swap(input_);
  socket_.ShutDownOutput();
  watcher_.SetTimer(kLingerDuration, [self = shared_from_this()] { self->Close(); });
  WaitForInput();
}

void HttpConnection::ReleaseExchange() {
  if (std::exchange(request_.exchange, nullptr) != nullptr) --pool_.num_open_exchanges;
}

}  // namespace caravan
