#include "server/http/openai_routes.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/api/openai/error.h"

namespace caravan {
namespace {

absl::StatusOr<OpenAiResponse> CreateImmediateResponse(absl::StatusOr<std::string> json) {
  if (!json.ok()) return json.status();
  return OpenAiResponse{.responder =
                            std::make_unique<ImmediateResponder<std::string>>(*std::move(json))};
}

constexpr auto kOpenAiRoutes = std::to_array<OpenAiRoute>({
    {"POST", "/v1/chat/completions", CallKind::kGeneration,
     [](const OpenAiService& service, auto /*path_suffix*/, auto body, CallContext& call) {
       return service.SubmitGeneration(OpenAiEndpoint::kChatCompletions, body, call);
     }},
    {"POST", "/v1/completions", CallKind::kGeneration,
     [](const OpenAiService& service, auto /*path_suffix*/, auto body, CallContext& call) {
       return service.SubmitGeneration(OpenAiEndpoint::kCompletions, body, call);
     }},
    {"POST", "/v1/chat/completions/render", CallKind::kQuery,
     [](const OpenAiService& service, auto /*path_suffix*/, auto body, CallContext& call) {
       return CreateImmediateResponse(
           service.HandleRender(OpenAiEndpoint::kChatCompletions, body, call));
     }},
    {"POST", "/v1/completions/render", CallKind::kQuery,
     [](const OpenAiService& service, auto /*path_suffix*/, auto body, CallContext& call) {
       return CreateImmediateResponse(
           service.HandleRender(OpenAiEndpoint::kCompletions, body, call));
     }},
    {"GET", "/v1/models", CallKind::kQuery,
     [](const OpenAiService& service, auto /*path_suffix*/, auto /*body*/, CallContext& /*call*/) {
       return CreateImmediateResponse(service.ListModels());
     }},
    {"GET", "/v1/models/", CallKind::kQuery,
     [](const OpenAiService& service, auto path_suffix, auto /*body*/, CallContext& /*call*/) {
       return CreateImmediateResponse(path_suffix.empty() ? service.ListModels()
                                                          : service.GetModel(path_suffix));
     }},
    {"POST", "/tokenize", CallKind::kQuery,
     [](const OpenAiService& service, auto /*path_suffix*/, auto body, CallContext& call) {
       return CreateImmediateResponse(service.HandleTokenize(body, call));
     }},
    {"POST", "/detokenize", CallKind::kQuery,
     [](const OpenAiService& service, auto /*path_suffix*/, auto body, CallContext& call) {
       return CreateImmediateResponse(service.HandleDetokenize(body, call));
     }},
    {"GET", "/health", CallKind::kHealthCheck, nullptr},
});

std::string EscapeRequestText(absl::string_view text) {
  constexpr size_t kMaxBytes = 200;
  return absl::CHexEscape(text.substr(0, kMaxBytes));
}

// A page can send a form or plain text to any origin, but JSON requires a CORS preflight.
absl::Status CheckContentType(const HttpRequestHead& head) {
  const absl::string_view content_type = head.FindHeader("content-type");
  const absl::string_view media_type =
      absl::StripAsciiWhitespace(content_type.substr(0, content_type.find(';')));
  // This is the default of `curl -d`. A page cannot set User-Agent without a preflight.
  const bool is_curl_default = media_type == "application/x-www-form-urlencoded" &&
                               absl::StartsWith(head.FindHeader("user-agent"), "curl/");
  if (is_curl_default || absl::EqualsIgnoreCase(media_type, "application/json")) {
    return absl::OkStatus();
  }
  return AttachHttpStatusCode(
      InvalidArgument("the Content-Type header is \"%s\", but must be application/json",
                      EscapeRequestText(content_type)),
      415);
}

}  // namespace

const OpenAiRoute* FindOpenAiRoute(absl::string_view path) {
  const auto route = std::ranges::find_if(kOpenAiRoutes, [&](const OpenAiRoute& candidate) {
    return absl::EndsWith(candidate.path, "/") ? absl::StartsWith(path, candidate.path)
                                               : path == candidate.path;
  });
  return route == kOpenAiRoutes.end() ? nullptr : &*route;
}

absl::Status CheckRouteAcceptsRequest(const OpenAiRoute* route, const HttpRequestHead& head) {
  if (route == nullptr) {
    const auto append_path = [](std::string* output, const OpenAiRoute& entry) {
      absl::StrAppend(output, entry.path, absl::EndsWith(entry.path, "/") ? "NAME" : "");
    };
    return absl::NotFoundError(absl::StrCat("the path ", EscapeRequestText(head.path),
                                            " does not exist; the paths are ",
                                            absl::StrJoin(kOpenAiRoutes, ", ", append_path)));
  }
  if (head.method != route->method) {
    return AttachHttpStatusCode(InvalidArgument("%s requires the method %s, not %s", route->path,
                                                route->method, EscapeRequestText(head.method)),
                                405);
  }
  if (route->method != "POST") return absl::OkStatus();
  const absl::string_view encoding = head.FindHeader("content-encoding");
  if (!encoding.empty() && !absl::EqualsIgnoreCase(encoding, "identity")) {
    return AttachHttpStatusCode(
        InvalidArgument("the Content-Encoding header is \"%s\", but compression is not supported",
                        EscapeRequestText(encoding)),
        415);
  }
  return CheckContentType(head);
}

}  // namespace caravan
