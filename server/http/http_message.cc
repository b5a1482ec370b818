#include "server/http/http_message.h"

#include <algorithm>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace caravan {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;

std::string DecodeRequestPath(absl::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t i = 0; i < target.size(); ++i) {
    const bool is_escape = target[i] == '%' && i + 2 < target.size() &&
                           absl::ascii_isxdigit(target[i + 1]) &&
                           absl::ascii_isxdigit(target[i + 2]);
    if (is_escape) {
      path += absl::HexStringToBytes(target.substr(i + 1, 2));
      i += 2;
    } else {
      path += target[i];
    }
  }
  return path;
}

}  // namespace

class HttpRequestParser::BeastParser final : public http::basic_parser</*isRequest=*/true> {
 public:
  BeastParser(int max_header_bytes, int64_t max_body_bytes)
      : max_header_bytes_(max_header_bytes), max_body_bytes_(max_body_bytes) {
    header_limit(max_header_bytes);
    // Beast would reject a large Content-Length before it completes the head.
    body_limit(boost::none);
  }

  size_t ParseBytes(absl::string_view input, std::string& body) {
    body_ = &body;
    size_t num_consumed_bytes = 0;
    beast::error_code parse_error;
    while (!parse_error && !error && !is_done() && num_consumed_bytes < input.size()) {
      const bool was_in_head = !has_head;
      const absl::string_view remainder = input.substr(num_consumed_bytes);
      const size_t num_bytes =
          put(boost::asio::const_buffer(remainder.data(), remainder.size()), parse_error);
      num_consumed_bytes += num_bytes;
      if (was_in_head) num_header_bytes_ += num_bytes;
    }
    // Beast applies its header limit to each call separately, and none to a chunk's header.
    const bool needs_more = parse_error == http::error::need_more;
    const size_t num_pending_bytes = needs_more ? input.size() - num_consumed_bytes : 0;
    if (parse_error == http::error::header_limit || num_header_bytes_ > max_header_bytes_ ||
        num_pending_bytes + (has_head ? 0 : num_header_bytes_) > max_header_bytes_) {
      SetError(431, absl::StrFormat("the request's headers exceed %d bytes", max_header_bytes_));
    } else if (parse_error && !needs_more) {
      SetError(400, "the request is not valid HTTP/1.1: " + parse_error.message());
    }
    return num_consumed_bytes;
  }

  HttpRequestHead head;
  bool has_head = false;
  std::optional<HttpError> error;

 private:
  void SetError(int status_code, std::string message) {
    if (!error) error = {status_code, std::move(message)};
  }

  // `num_bytes` is the length of the body or of one chunk, and may be any 64-bit value.
  void CheckBodySize(uint64_t num_bytes) {
    if (num_bytes > max_body_bytes_ - num_body_bytes_) {
      return SetError(413, absl::StrFormat("the request's body exceeds %d bytes", max_body_bytes_));
    }
    num_body_bytes_ += num_bytes;
  }

  void on_request_impl(http::verb /*verb*/, beast::string_view method, beast::string_view target,
                       int version, beast::error_code& /*error_code*/) override {
    head.method = method;
    head.path = DecodeRequestPath({target.data(), target.size()});
    head.is_http_1_0 = version == 10;
  }

  void on_field_impl(http::field field, beast::string_view name, beast::string_view value,
                     beast::error_code& /*error_code*/) override {
    if (has_head) return;  // A trailer.
    if (field == http::field::transfer_encoding && !beast::iequals(value, "chunked")) {
      SetError(501, "the only supported Transfer-Encoding is chunked");
    }
    head.headers.emplace_back(absl::AsciiStrToLower({name.data(), name.size()}), value);
  }

  void on_header_impl(beast::error_code& /*error_code*/) override {
    has_head = true;
    head.keep_alive = keep_alive();
    if (content_length()) CheckBodySize(*content_length());
    if (content_length() && !error) head.content_length = *content_length();
  }

  void on_chunk_header_impl(uint64_t num_bytes, beast::string_view /*extensions*/,
                            beast::error_code& /*error_code*/) override {
    CheckBodySize(num_bytes);
  }

  size_t on_body_impl(beast::string_view bytes, beast::error_code& /*error_code*/) override {
    body_->append(bytes.data(), bytes.size());
    return bytes.size();
  }

  size_t on_chunk_body_impl(uint64_t /*num_remaining_bytes*/, beast::string_view bytes,
                            beast::error_code& error_code) override {
    return on_body_impl(bytes, error_code);
  }

  // Beast requires these overrides.
  void on_response_impl(int /*status_code*/, beast::string_view /*reason*/, int /*version*/,
                        beast::error_code& /*error_code*/) override {}
  void on_body_init_impl(const boost::optional<uint64_t>& /*content_length*/,
                         beast::error_code& /*error_code*/) override {}
  void on_finish_impl(beast::error_code& /*error_code*/) override {}

  const size_t max_header_bytes_;
  const uint64_t max_body_bytes_;
  size_t num_header_bytes_ = 0;
  uint64_t num_body_bytes_ = 0;
  std::string* body_ = nullptr;  // Valid during ParseBytes.
};

absl::string_view HttpRequestHead::FindHeader(absl::string_view name) const {
  const auto header =
      std::ranges::find_if(headers, [&](const auto& entry) { return entry.first == name; });
  return header == headers.end() ? absl::string_view() : header->second;
}

HttpRequestParser::HttpRequestParser(int max_header_bytes, int64_t max_body_bytes)
    : parser_(std::make_unique<BeastParser>(max_header_bytes, max_body_bytes)) {}

HttpRequestParser::~HttpRequestParser() = default;

size_t HttpRequestParser::ParseBytes(absl::string_view input, std::string& body) {
  return parser_->ParseBytes(input, body);
}

bool HttpRequestParser::has_head() const { return parser_->has_head; }
bool HttpRequestParser::is_done() const { return parser_->is_done() && !parser_->error; }
const std::optional<HttpError>& HttpRequestParser::error() const { return parser_->error; }
HttpRequestHead HttpRequestParser::TakeHead() { return std::move(parser_->head); }

std::string FormatResponseHead(int status_code, const HttpHeaders& headers) {
  std::string head = absl::StrCat(
      "HTTP/1.1 ", status_code, " ",
      std::string(http::obsolete_reason(static_cast<http::status>(status_code))), "\r\nDate: ",
      absl::FormatTime("%a, %d %b %Y %H:%M:%S GMT\r\n", absl::Now(), absl::UTCTimeZone()));
  for (const auto& [name, value] : headers) absl::StrAppend(&head, name, ": ", value, "\r\n");
  return head + "\r\n";
}

}  // namespace caravan
