#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/access/admission_controller.h"
#include "server/api/openai/service.h"
#include "server/http/http_message.h"

namespace caravan {

struct OpenAiRoute {
  // `path_suffix` is the rest of the request's path after a prefix route's `path`.
  using Handler = absl::StatusOr<OpenAiResponse> (*)(const OpenAiService& service,
                                                     absl::string_view path_suffix,
                                                     absl::string_view body, CallContext& call);

  absl::string_view method;
  absl::string_view path;  // A prefix if it ends with a slash.
  CallKind kind;
  Handler handler;  // Null for the health check.
};

// Returns null if no route has this path.
const OpenAiRoute* FindOpenAiRoute(absl::string_view path);

// Checks that `route`, which may be null, accepts the method and the body's encoding.
absl::Status CheckRouteAcceptsRequest(const OpenAiRoute* route, const HttpRequestHead& head);

}  // namespace caravan
