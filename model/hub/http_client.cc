#include "model/hub/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace caravan {
namespace {

struct UrlOrigin {
  bool operator==(const UrlOrigin&) const = default;

  std::string scheme;
  std::string host;
  std::string port;
};

std::optional<UrlOrigin> ParseOrigin(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed_url(curl_url(),
                                                                       curl_url_cleanup);
  if (curl_url_set(parsed_url.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
    return std::nullopt;
  }
  const auto get_part = [&](CURLUPart part) {
    char* text = nullptr;
    curl_url_get(parsed_url.get(), part, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
    return absl::AsciiStrToLower(text == nullptr ? "" : text);
  };
  return UrlOrigin{get_part(CURLUPART_SCHEME), get_part(CURLUPART_HOST), get_part(CURLUPART_PORT)};
}

bool HasFileMetadata(const HubResponse& response) {
  return response.headers.contains("x-repo-commit") &&
         (response.headers.contains("x-linked-etag") || response.headers.contains("etag"));
}

}  // namespace

// The state of one request, shared with libcurl's callbacks. A callback aborts the request by
// returning 0.
struct HttpClient::Transfer {
  static size_t OnHeader(char* data, size_t /*element_size*/, size_t size, void* user_data) {
    HubResponse& response = static_cast<Transfer*>(user_data)->response;
    const absl::string_view line = absl::StripAsciiWhitespace({data, size});
    if (absl::StartsWith(line, "HTTP/")) {
      const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
      if (fields.size() < 2 || !absl::SimpleAtoi(fields[1], &response.status_code)) return 0;
      absl::erase_if(response.headers,
                     [](const auto& header) { return !absl::StartsWith(header.first, "x-"); });
    } else if (!line.empty()) {
      const std::pair<absl::string_view, absl::string_view> header =
          absl::StrSplit(line, absl::MaxSplits(':', 1));
      response.headers[absl::AsciiStrToLower(header.first)] =
          std::string(absl::StripAsciiWhitespace(header.second));
    }
    return size;
  }

  static size_t OnBody(char* data, size_t /*element_size*/, size_t size, void* user_data) {
    Transfer& transfer = *static_cast<Transfer*>(user_data);
    if (!transfer.response.is_success()) return size;
    transfer.callback_status = (*transfer.on_body)(transfer.response, {data, size});
    return transfer.callback_status.ok() ? size : 0;
  }

  bool is_head_request() const { return on_body == nullptr; }

  const BodyCallback* on_body = nullptr;
  int64_t range_start = 0;
  absl::Duration idle_timeout;

  HubResponse response;
  absl::Status callback_status;
};

std::string HubResponse::GetHeader(absl::string_view lowercase_name) const {
  const auto header = headers.find(lowercase_name);
  return header == headers.end() ? "" : header->second;
}

HttpClient::HttpClient(const HubClientSettings& settings)
    : settings_(settings), curl_handle_(curl_easy_init(), curl_easy_cleanup) {}

absl::StatusOr<HubResponse> HttpClient::SendHead(const std::string& url,
                                                 absl::Duration idle_timeout) {
  Transfer transfer{.idle_timeout = idle_timeout};
  return FollowRedirects(url, transfer);
}

absl::StatusOr<HubResponse> HttpClient::SendGet(const std::string& url, int64_t range_start,
                                                const BodyCallback& on_body) {
  Transfer transfer{
      .on_body = &on_body, .range_start = range_start, .idle_timeout = settings_.download_timeout};
  return FollowRedirects(url, transfer);
}

absl::StatusOr<HubResponse> HttpClient::FollowRedirects(const std::string& url,
                                                        Transfer& transfer) {
  constexpr int kMaxRedirects = 20;
  // Errors include only `url`, because a redirect's URL may contain a signature.
  const std::string error_prefix = absl::StrCat("cannot fetch ", url);
  std::string request_url = url;
  for (int num_redirects = 0; num_redirects <= kMaxRedirects; ++num_redirects) {
    absl::StatusOr<std::string> redirect_url = PerformRequest(request_url, transfer);
    RETURN_IF_ERROR(transfer.callback_status);
    RETURN_IF_ERROR(WithContext(error_prefix, redirect_url.status()));
    const HubResponse& response = transfer.response;
    if (redirect_url->empty()) return response;
    if (transfer.is_head_request() && HasFileMetadata(response) &&
        (response.headers.contains("x-linked-size") ||
         !IsHubUrl(*redirect_url, settings_.endpoint))) {
      return response;
    }
    request_url = *std::move(redirect_url);
  }
  return absl::UnknownError(absl::StrCat(error_prefix, ": over ", kMaxRedirects, " redirects"));
}

absl::StatusOr<std::string> HttpClient::PerformRequest(const std::string& url, Transfer& transfer) {
  constexpr long kMaxConnectTimeoutSeconds = 15;
  const long timeout_seconds = absl::ToInt64Seconds(transfer.idle_timeout);
  std::array<char, CURL_ERROR_SIZE> error_buffer{};
  CURL* curl = curl_handle_.get();
  if (curl == nullptr) return absl::InternalError("curl_easy_init failed");

  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "caravan");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT,
                   std::min(timeout_seconds, kMaxConnectTimeoutSeconds));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout_seconds);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error_buffer.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Transfer::OnHeader);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (transfer.is_head_request()) curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
  if (transfer.range_start > 0) {
    curl_easy_setopt(curl, CURLOPT_RANGE, absl::StrCat(transfer.range_start, "-").c_str());
  }
  if (!settings_.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_directory.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, settings_.ca_directory.c_str());
  }
  if (!settings_.access_token.value.empty() && IsHubUrl(url, settings_.endpoint)) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings_.access_token.value.c_str());
  }

  const CURLcode result = curl_easy_perform(curl);
  const char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  std::string redirect_url = location == nullptr ? "" : location;
  // Drops the token and the pointers to local variables, but keeps the connections.
  curl_easy_reset(curl);
  if (result == CURLE_OK) return redirect_url;
  return absl::UnavailableError(error_buffer[0] != '\0' ? error_buffer.data()
                                                        : curl_easy_strerror(result));
}

bool IsHubUrl(const std::string& url, const std::string& endpoint) {
  const std::optional<UrlOrigin> origin = ParseOrigin(url);
  const std::optional<UrlOrigin> endpoint_origin = ParseOrigin(endpoint);
  if (!origin || !endpoint_origin) return false;
  const auto is_https_host = [&](const std::string& host) {
    return origin == UrlOrigin{"https", host, "443"};
  };
  return origin == endpoint_origin || is_https_host(endpoint_origin->host) ||
         is_https_host("huggingface.co") || is_https_host("hf.co");
}

std::string EscapeUrlSegment(const std::string& segment) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped_segment(
      curl_easy_escape(nullptr, segment.c_str(), 0), curl_free);
  return escaped_segment.get();
}

}  // namespace caravan
