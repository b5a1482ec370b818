#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "model/hub/hub_settings.h"

namespace caravan {

struct HubResponse {
  // Returns an empty string if the header is absent.
  std::string GetHeader(absl::string_view lowercase_name) const;

  bool is_success() const { return status_code / 100 == 2; }
  bool is_redirect() const { return status_code / 100 == 3; }

  int status_code = 0;
  // Keyed by lowercase name. Includes the "x-" headers of intermediate redirects.
  absl::flat_hash_map<std::string, std::string> headers;
};

// A blocking client for the hub, which follows redirects and reuses connections. A transport
// failure (a connection error, a timeout or a truncated body) is UNAVAILABLE. An HTTP error status
// is returned as a normal response. Not thread-safe.
class HttpClient {
 public:
  // Receives each chunk of a 2xx response body. Returning an error aborts the request.
  using BodyCallback = std::function<absl::Status(const HubResponse&, absl::string_view chunk)>;

  // `settings` must outlive the client. Its token is sent only to URLs for which IsHubUrl is true.
  explicit HttpClient(const HubClientSettings& settings);

  // Does not follow a redirect that carries a file's metadata and leads to a storage host, whose
  // signed URL may be valid only for GET.
  absl::StatusOr<HubResponse> SendHead(const std::string& url, absl::Duration idle_timeout);

  // The status code is 206 if the body starts at `range_start`, and 200 if it starts at byte 0.
  absl::StatusOr<HubResponse> SendGet(const std::string& url, int64_t range_start,
                                      const BodyCallback& on_body);

 private:
  struct Transfer;

  absl::StatusOr<HubResponse> FollowRedirects(const std::string& url, Transfer& transfer);

  // Returns the absolute URL of the response's redirect, or an empty string.
  absl::StatusOr<std::string> PerformRequest(const std::string& url, Transfer& transfer);

  const HubClientSettings& settings_;
  const std::unique_ptr<void, void (*)(void*)> curl_handle_;
};

// True if `url` has the origin of `endpoint`, or is HTTPS on the default port of the endpoint's
// host or of the public hub, to which a mirror may redirect.
bool IsHubUrl(const std::string& url, const std::string& endpoint);

// Percent-encodes one segment of a URL path.
std::string EscapeUrlSegment(const std::string& segment);

}  // namespace caravan
