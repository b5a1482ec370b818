#include "server/api/openai/error.h"

#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "server/api/openai/json_text.h"

namespace caravan {
namespace {

// The keys of an absl::Status's payloads.
constexpr absl::string_view kParamPayload = "caravan/openai.param";
constexpr absl::string_view kCodePayload = "caravan/openai.code";
constexpr absl::string_view kHttpStatusPayload = "caravan/http.status";

std::string GetPayloadText(const absl::Status& status, absl::string_view key) {
  return std::string(status.GetPayload(key).value_or(absl::Cord()));
}

std::string QuoteTextOrNull(absl::string_view text) {
  return text.empty() ? "null" : QuoteJsonText(text);
}

// Returns the error object's `type`, and its default `code`.
std::pair<absl::string_view, absl::string_view> GetErrorTypeAndCode(int http_status_code) {
  if (http_status_code == 401) return {"authentication_error", "invalid_api_key"};
  if (http_status_code == 403) return {"permission_error", ""};
  if (http_status_code == 429) return {"rate_limit_error", "rate_limit_exceeded"};
  return {http_status_code >= 500 ? "server_error" : "invalid_request_error", ""};
}

}  // namespace

absl::Status AttachErrorDetails(absl::Status status, absl::string_view param,
                                absl::string_view code) {
  status.SetPayload(kParamPayload, absl::Cord(param));
  status.SetPayload(kCodePayload, absl::Cord(code));
  return status;
}

absl::Status AttachHttpStatusCode(absl::Status status, int http_status_code) {
  // Clang, which builds the fuzzers, cannot link GCC's instantiation of Cord(std::string&&).
  const std::string payload = absl::StrCat(http_status_code);
  status.SetPayload(kHttpStatusPayload, absl::Cord(payload));
  return status;
}

int GetHttpStatusCode(const absl::Status& status) {
  if (int code = 0; absl::SimpleAtoi(GetPayloadText(status, kHttpStatusPayload), &code))
    return code;
  using enum absl::StatusCode;
  switch (status.code()) {
    case kOk:
      return 200;
    case kInvalidArgument:
    case kFailedPrecondition:
    case kUnimplemented:  // Clients retry a status of 500 or more.
      return 400;
    case kUnauthenticated:
      return 401;
    case kPermissionDenied:
      return 403;
    case kNotFound:
      return 404;
    // It affects one request and would recur. With 500, a router would stop using this server.
    case kInternal:
      return 422;
    case kResourceExhausted:
      return 429;
    case kUnavailable:
      return 503;
    default:
      return 500;
  }
}

std::string FormatOpenAiError(const absl::Status& status, absl::string_view message) {
  const auto [type, default_code] = GetErrorTypeAndCode(GetHttpStatusCode(status));
  const std::string code = GetPayloadText(status, kCodePayload);
  return absl::StrCat(R"({"error":{"message":)", QuoteJsonText(message), R"(,"type":")", type,
                      R"(","param":)", QuoteTextOrNull(GetPayloadText(status, kParamPayload)),
                      R"(,"code":)", QuoteTextOrNull(code.empty() ? default_code : code), "}}");
}

}  // namespace caravan
