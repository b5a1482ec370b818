#include "model/hub/retry_policy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/spdlog.h"

namespace caravan {
namespace {

constexpr int kMaxRetries = 5;
constexpr std::array kRetriedStatusCodes = {408, 429, 500, 502, 503, 504};
constexpr absl::Duration kMaxBackoffDelay = absl::Seconds(8);
// The hub's rate-limit window is 5 minutes. A response that requests a longer delay is not retried.
constexpr absl::Duration kMaxRequestedDelay = absl::Minutes(10);

// Parses the parameter `name` of a header such as `"resolvers";r=0;t=55`.
std::optional<uint32_t> ParseRateLimitParameter(absl::string_view header, absl::string_view name) {
  for (const absl::string_view parameter : absl::StrSplit(header, absl::ByAnyChar(";,"))) {
    const std::pair<absl::string_view, absl::string_view> name_and_value =
        absl::StrSplit(parameter, absl::MaxSplits('=', 1));
    uint32_t value = 0;
    if (absl::StripAsciiWhitespace(name_and_value.first) == name &&
        absl::SimpleAtoi(name_and_value.second, &value)) {
      return value;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<absl::Duration> ParseRetryDelay(const HubResponse& response) {
  // Every response has a RateLimit header. It explains a 429 only if no requests remain.
  const std::string rate_limit = response.GetHeader("ratelimit");
  if (response.status_code == 429 && ParseRateLimitParameter(rate_limit, "r") == 0) {
    if (const auto reset_seconds = ParseRateLimitParameter(rate_limit, "t")) {
      return absl::Seconds(*reset_seconds);
    }
  }
  uint32_t delay_seconds = 0;
  if (!absl::SimpleAtoi(response.GetHeader("retry-after"), &delay_seconds)) return std::nullopt;
  return absl::Seconds(delay_seconds);
}

bool RetryPolicy::WaitBeforeRetry(const std::string& url,
                                  const absl::StatusOr<HubResponse>& result) {
  const bool is_transient = result.ok()
                                ? std::ranges::contains(kRetriedStatusCodes, result->status_code)
                                : absl::IsUnavailable(result.status());
  if (!is_transient || num_retries_ == kMaxRetries) return false;
  const std::optional<absl::Duration> requested_delay =
      result.ok() ? ParseRetryDelay(*result) : std::nullopt;
  if (requested_delay > kMaxRequestedDelay) return false;
  // The extra second covers the rounding of the requested delay.
  const absl::Duration delay = requested_delay
                                   ? *requested_delay + absl::Seconds(1)
                                   : std::min(absl::Seconds(1 << num_retries_), kMaxBackoffDelay);
  ++num_retries_;
  const std::string error_message =
      result.ok() ? absl::StrCat("cannot fetch ", url, ": HTTP ", result->status_code)
                  : std::string(result.status().message());
  spdlog::warn("{}; retry {} of {} in {} s", error_message, num_retries_, kMaxRetries,
               absl::ToInt64Seconds(delay));
  sleep_function_(delay);
  return true;
}

}  // namespace caravan
