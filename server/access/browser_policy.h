#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/access/security.h"

namespace caravan {

// The headers that a browser sets and a web page cannot change. An absent header is empty.
struct BrowserHeaders {
  absl::string_view origin;
  absl::string_view host;
  absl::string_view sec_fetch_site;
};

// Prevents web pages from using an HTTP port through their visitor's browser, which has access to
// loopback and sends client certificates automatically. Immutable.
class BrowserPolicy {
 public:
  BrowserPolicy(const SecurityConfig& security, absl::string_view listen_address);

  // PERMISSION_DENIED for a request from an origin that is not allowed, or for a host name that DNS
  // rebinding may have resolved to loopback.
  absl::Status CheckRequest(const BrowserHeaders& headers) const;

  // True if pages of `origin` may read responses, through CORS.
  bool IsOriginAllowed(absl::string_view origin) const;

 private:
  bool IsHostAllowed(absl::string_view host_header) const;

  std::vector<std::string> allowed_origins_;
  std::vector<std::string> allowed_hosts_;
  // A page has no API key unless the user provides one, so a port with keys does not check
  // origins, and checks hosts only if `http_allowed_hosts` is set.
  bool checks_origin_;
  bool checks_host_;
};

// Checks the syntax of the allowed origins and hosts, which require a non-empty `http_address`.
absl::Status ValidateBrowserOptions(const SecurityOptions& options, absl::string_view http_address);

}  // namespace caravan
