#pragma once

// HTTP/1.1 syntax, without I/O. Boost.Beast compiles slowly, so only the implementation includes
// it.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace caravan {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequestHead {
  bool operator==(const HttpRequestHead&) const = default;

  // Returns the first value of the header `name`, which is in lower case, or else an empty view.
  absl::string_view FindHeader(absl::string_view name) const;

  std::string method;
  std::string path;     // Percent-decoded, and without the query string.
  HttpHeaders headers;  // The names are in lower case.
  std::optional<int64_t> content_length;
  bool is_http_1_0 = false;
  bool keep_alive = false;
};

struct HttpError {
  int status_code;
  std::string message;
};

// Parses one request incrementally.
class HttpRequestParser {
 public:
  HttpRequestParser(int max_header_bytes, int64_t max_body_bytes);
  ~HttpRequestParser();

  // Consumes a prefix of `input`, up to the end of the request, and returns its length. The next
  // call's `input` must start with the remainder. Appends the decoded body to `body`.
  size_t ParseBytes(absl::string_view input, std::string& body);

  bool has_head() const;
  bool is_done() const;
  const std::optional<HttpError>& error() const;

  // Requires has_head(). Call it at most once.
  HttpRequestHead TakeHead();

 private:
  class BeastParser;

  const std::unique_ptr<BeastParser> parser_;
};

// Returns the status line, the Date header, `headers` and the blank line.
std::string FormatResponseHead(int status_code, const HttpHeaders& headers);

}  // namespace caravan
