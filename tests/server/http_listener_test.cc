#include "server/http/http_listener.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/access/address.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

constexpr absl::string_view kLastRequest = "GET /last HTTP/1.1\r\nConnection: close\r\n\r\n";

class TcpClient {
 public:
  explicit TcpClient(const std::string& address) : fd_(socket(AF_INET, SOCK_STREAM, 0)) {
    const SocketAddress resolved = ResolveListenAddress(address).value();
    EXPECT_EQ(connect(fd_, resolved.as_sockaddr(), resolved.size), 0);
  }
  TcpClient(const TcpClient&) = delete;
  ~TcpClient() { close(fd_); }

  // Sends `request`, and returns everything that arrives until the server closes the connection.
  std::string SendAndReadToEnd(absl::string_view request) const {
    send(fd_, request.data(), request.size(), MSG_NOSIGNAL);
    std::string response;
    std::array<char, 4096> buffer;
    for (ssize_t num_bytes = 0; (num_bytes = read(fd_, buffer.data(), buffer.size())) > 0;) {
      response.append(buffer.data(), num_bytes);
    }
    return response;
  }

 private:
  const int fd_;
};

class HttpListenerTest : public testing::Test {
 protected:
  void StartListener(const HttpLimits& limits) {
    listener_.emplace(
        limits, CreateSynchronousExchangeFactory([](const HttpRequest& request) {
          return HttpResponse{
              .body = absl::StrCat("<", request.method, " ", request.path, " ", request.body, ">")};
        }));
    address_ = listener_->Listen("127.0.0.1:0").value();
  }

  std::optional<HttpListener> listener_;
  std::string address_;
};

TEST_F(HttpListenerTest, ServesPipelinedRequestsOnOneConnection) {
  StartListener({.max_body_bytes = 2});
  const std::string response = TcpClient(address_).SendAndReadToEnd(
      absl::StrCat("POST /a?query HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi",
                   "HEAD /b HTTP/1.1\r\n\r\n", kLastRequest));
  EXPECT_THAT(response, testing::HasSubstr("\r\n\r\n<POST /a hi>HTTP/1.1 200 OK"));
  EXPECT_THAT(response, testing::HasSubstr("Content-Length: 9\r\n\r\nHTTP/1.1 200 OK"));
  EXPECT_THAT(response, testing::EndsWith("<GET /last >"));
}

TEST_F(HttpListenerTest, RejectsMalformedAndOversizedRequests) {
  StartListener({.max_header_bytes = 100, .max_body_bytes = 2});
  const auto send_request = [&](const std::string& request) {
    return TcpClient(address_).SendAndReadToEnd(request);
  };
  EXPECT_THAT(send_request("not HTTP at all\r\n\r\n"), testing::StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(send_request("POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\n"),
              testing::StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(send_request("GET / HTTP/1.1\r\nName: " + std::string(200, 'x')),
              testing::StartsWith("HTTP/1.1 431"));
}

TEST_F(HttpListenerTest, NewConnectionEvictsTheOldestIdleConnectionAtTheLimit) {
  StartListener({.max_connections = 3, .first_request_timeout = absl::Hours(1)});
  std::deque<TcpClient> clients;
  for (int i = 0; i < 4; ++i) clients.emplace_back(address_);
  EXPECT_EQ(clients[0].SendAndReadToEnd(""), "");
  for (int i = 1; i < 4; ++i) {
    EXPECT_THAT(clients[i].SendAndReadToEnd(kLastRequest), testing::EndsWith("<GET /last >"));
  }
}

TEST_F(HttpListenerTest, ClosesAnIdleConnectionAndAnIncompleteRequestAfterTheTimeout) {
  StartListener({.first_request_timeout = absl::Milliseconds(10)});
  EXPECT_EQ(TcpClient(address_).SendAndReadToEnd(""), "");
  EXPECT_EQ(TcpClient(address_).SendAndReadToEnd("GET / HTTP/1.1\r\n"), "");
}

TEST_F(HttpListenerTest, IdleTimeoutAppliesAfterAResponse) {
  StartListener({.first_request_timeout = absl::Hours(1), .idle_timeout = absl::Milliseconds(10)});
  EXPECT_THAT(TcpClient(address_).SendAndReadToEnd("GET /a HTTP/1.1\r\n\r\n"),
              testing::EndsWith("<GET /a >"));
}

TEST_F(HttpListenerTest, IncompleteBodyGetsContinueAndThenRequestTimeout) {
  StartListener({.max_body_bytes = 2, .body_timeout = absl::Milliseconds(10)});
  EXPECT_THAT(TcpClient(address_).SendAndReadToEnd(
                  "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"),
              testing::StartsWith("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 408"));
}

TEST_F(HttpListenerTest, ClientThatSendsAWholeOversizedBodyReceivesTheError) {
  StartListener({.max_body_bytes = 2});
  EXPECT_THAT(TcpClient(address_).SendAndReadToEnd(
                  "POST / HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n" + std::string(8000000, 'x')),
              testing::StartsWith("HTTP/1.1 413"));
}

TEST_F(HttpListenerTest, DecodesAChunkedBodyAndLimitsItsTotalSize) {
  StartListener({.max_body_bytes = 3});
  const auto send_chunks = [&](absl::string_view chunks) {
    return TcpClient(address_).SendAndReadToEnd(absl::StrCat(
        "POST /a%2Fb HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", chunks, kLastRequest));
  };
  EXPECT_THAT(send_chunks("2\r\nab\r\n1;name=value\r\nc\r\n0\r\nTrailer: 1\r\n\r\n"),
              testing::AllOf(testing::HasSubstr("<POST /a/b abc>"), testing::HasSubstr("/last")));
  EXPECT_THAT(send_chunks("2\r\nab\r\n2\r\ncd\r\n0\r\n\r\n"), testing::StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(send_chunks(std::string(40'000, '0')), testing::StartsWith("HTTP/1.1 431"));
}

TEST_F(HttpListenerTest, AmbiguousBodyLengthIsRejectedAndEndsTheConnection) {
  StartListener({.max_body_bytes = 100});
  for (const absl::string_view headers :
       {"Content-Length: 0\r\nTransfer-Encoding: chunked", "Content-Length: 0\r\nContent-Length: 5",
        "Transfer-Encoding: gzip"}) {
    const std::string response = TcpClient(address_).SendAndReadToEnd(
        absl::StrCat("POST / HTTP/1.1\r\n", headers, "\r\n\r\n", kLastRequest));
    EXPECT_THAT(response, testing::ContainsRegex("^HTTP/1.1 (400|501)")) << headers;
    EXPECT_THAT(response, testing::Not(testing::HasSubstr("/last"))) << headers;
  }
}

TEST(HttpRequestParserTest, HeaderLimitAppliesToAHeadThatArrivesInSeveralReads) {
  HttpRequestParser parser(/*max_header_bytes=*/100, /*max_body_bytes=*/0);
  std::string input = "GET / HTTP/1.1\r\n";
  std::string body;
  for (int i = 0; i < 20 && !parser.error(); ++i) {
    input += "Name: value\r\n";
    input.erase(0, parser.ParseBytes(input, body));
  }
  ASSERT_TRUE(parser.error());
  EXPECT_EQ(parser.error()->status_code, 431);
}

TEST_F(HttpListenerTest, DestructorClosesOpenConnections) {
  StartListener({.first_request_timeout = absl::Hours(1)});
  const TcpClient idle_client(address_);
  // Connections are accepted in order, so this proves that `idle_client` has been accepted.
  EXPECT_NE(TcpClient(address_).SendAndReadToEnd(kLastRequest), "");
  listener_.reset();
  EXPECT_EQ(idle_client.SendAndReadToEnd(""), "");
}

}  // namespace
}  // namespace caravan
