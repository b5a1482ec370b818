#include "server/access/browser_policy.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "base/status.h"

namespace caravan {
namespace {

bool ContainsIgnoringCase(const std::vector<std::string>& values, absl::string_view value) {
  return std::ranges::any_of(
      values, [&](const std::string& entry) { return absl::EqualsIgnoreCase(entry, value); });
}

bool IsIpAddress(const std::string& host) {
  in6_addr address = {};
  return inet_pton(AF_INET, host.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &address) == 1;
}

// True if `text` is not empty and has only letters, digits and characters of `punctuation`.
bool IsAlphanumericWith(absl::string_view text, absl::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char character) {
    return absl::ascii_isalnum(character) || absl::StrContains(punctuation, character);
  });
}

std::string QuoteHeaderValue(absl::string_view value) {
  constexpr size_t kMaxBytes = 256;
  return absl::StrCat("\"", absl::CHexEscape(value.substr(0, kMaxBytes)), "\"");
}

}  // namespace

BrowserPolicy::BrowserPolicy(const SecurityConfig& security, absl::string_view listen_address)
    : allowed_origins_(security.options.http_allowed_origins),
      allowed_hosts_(security.options.http_allowed_hosts),
      checks_origin_(security.client.api_keys.empty()) {
  // On another interface, clients use names that the server cannot know, unless they are listed.
  const bool is_loopback =
      ResolveListenAddress(listen_address).value_or(SocketAddress()).IsLoopback();
  checks_host_ =
      !allowed_hosts_.empty() || (is_loopback && !security.client.RequiresAuthentication());
  allowed_hosts_.emplace_back("localhost");
  allowed_hosts_.push_back(ParseHostPort(listen_address).value_or(HostPort()).host);
}

absl::Status BrowserPolicy::CheckRequest(const BrowserHeaders& headers) const {
  if (checks_host_ && !IsHostAllowed(headers.host)) {
    return absl::PermissionDeniedError(
        absl::StrCat("the Host header is ", QuoteHeaderValue(headers.host),
                     ", but must be localhost, an IP address or one of `http_allowed_hosts`"));
  }
  if (!checks_origin_ || IsOriginAllowed(headers.origin)) return absl::OkStatus();
  if (!headers.origin.empty()) {
    return absl::PermissionDeniedError(
        absl::StrCat("the Origin header is ", QuoteHeaderValue(headers.origin),
                     ", which is not one of `http_allowed_origins`"));
  }
  // A browser omits Origin from a page's GET requests, such as those for images.
  if (absl::EndsWith(headers.sec_fetch_site, "-site")) {
    return absl::PermissionDeniedError(
        absl::StrCat("the Sec-Fetch-Site header is ", QuoteHeaderValue(headers.sec_fetch_site),
                     ", but only pages of `http_allowed_origins` may use this port"));
  }
  return absl::OkStatus();
}

bool BrowserPolicy::IsOriginAllowed(absl::string_view origin) const {
  return ContainsIgnoringCase(allowed_origins_, origin);
}

bool BrowserPolicy::IsHostAllowed(absl::string_view host_header) const {
  if (host_header.empty()) return true;  // Every browser sends the header.
  absl::StatusOr<HostPort> address = ParseHostPort(host_header);
  if (!address.ok()) address = ParseHostPort(absl::StrCat(host_header, ":0"));
  return address.ok() &&
         (IsIpAddress(address->host) || ContainsIgnoringCase(allowed_hosts_, address->host));
}

absl::Status ValidateBrowserOptions(const SecurityOptions& options,
                                    absl::string_view http_address) {
  if (http_address.empty() &&
      !(options.http_allowed_origins.empty() && options.http_allowed_hosts.empty())) {
    return InvalidArgument("`http_allowed_origins` and `http_allowed_hosts` require `listen.http`");
  }
  for (const absl::string_view origin : options.http_allowed_origins) {
    const size_t separator_index = origin.find("://");
    if (separator_index == absl::string_view::npos ||
        !IsAlphanumericWith(origin.substr(0, separator_index), "+-.") ||
        !IsAlphanumericWith(origin.substr(separator_index + 3), "-._:[]")) {
      return InvalidArgument(
          "`http_allowed_origins` has %s, but an origin is SCHEME://HOST[:PORT], without a path or "
          "a wildcard",
          QuoteHeaderValue(origin));
    }
  }
  for (const std::string& host : options.http_allowed_hosts) {
    if (!IsAlphanumericWith(host, "-._")) {
      return InvalidArgument(
          "`http_allowed_hosts` has %s, but a host name has no scheme, port or wildcard",
          QuoteHeaderValue(host));
    }
  }
  return absl::OkStatus();
}

}  // namespace caravan
