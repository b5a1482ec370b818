// Fuzzes the HTTP request parser and the checks of a request's headers. The result must not depend
// on how the input is split into reads.

#include <optional>

#include "server/access/browser_policy.h"
#include "server/http/http_message.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

constexpr int kFuzzMaxBodyBytes = 64;

struct ParsedHttpRequest {
  bool operator==(const ParsedHttpRequest&) const = default;

  HttpRequestHead head;
  std::string body;
  size_t num_consumed_bytes = 0;
};

// Returns nullopt for an invalid or incomplete request.
std::optional<ParsedHttpRequest> ParseInReads(absl::string_view input, size_t read_size) {
  HttpRequestParser parser(/*max_header_bytes=*/512, kFuzzMaxBodyBytes);
  ParsedHttpRequest request;
  for (size_t end = 0; end < input.size() && !parser.is_done() && !parser.error();) {
    end += read_size;
    const absl::string_view unparsed = input.substr(0, end).substr(request.num_consumed_bytes);
    // An exact copy lets AddressSanitizer detect a read past the end.
    const std::vector<char> buffer(unparsed.begin(), unparsed.end());
    request.num_consumed_bytes += parser.ParseBytes({buffer.data(), buffer.size()}, request.body);
  }
  CheckOrAbort(request.body.size() <= kFuzzMaxBodyBytes);
  if (!parser.is_done()) return std::nullopt;
  request.head = parser.TakeHead();
  return request;
}

void FuzzHttpRequest(absl::string_view input) {
  static const BrowserPolicy policy({}, "127.0.0.1:0");
  const std::optional<ParsedHttpRequest> request = ParseInReads(input, input.size());
  for (const size_t read_size : {1, 7}) {
    const std::optional<ParsedHttpRequest> split_request = ParseInReads(input, read_size);
    if (request && split_request) CheckOrAbort(request == split_request);
  }
  if (!request) return;
  const HttpRequestHead& head = request->head;
  CheckOrAbort(!head.content_length || head.content_length == request->body.size());
  const absl::string_view origin = head.FindHeader("origin");
  const absl::Status status =
      policy.CheckRequest({.origin = origin, .host = head.FindHeader("host")});
  CheckOrAbort(origin.empty() || absl::IsPermissionDenied(status));
}

std::vector<std::string> MakeHttpSeeds() {
  return {"GET /v1/models/a%2Fb?x HTTP/1.0\r\nHost: [::1]:80\r\nOrigin: null\r\n\r\n",
          "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}",
          "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nA: b\r\n\r\n"};
}

}  // namespace

FuzzTarget MakeHttpTarget() { return {FuzzHttpRequest, MakeHttpSeeds}; }

}  // namespace caravan
