#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace caravan {

// Returns `status` with the `param` and `code` of its OpenAI error object. Either may be empty.
absl::Status AttachErrorDetails(absl::Status status, absl::string_view param,
                                absl::string_view code = "");

// Returns `status` with an HTTP status code that replaces the default for its canonical code.
absl::Status AttachHttpStatusCode(absl::Status status, int http_status_code);

int GetHttpStatusCode(const absl::Status& status);

// Returns {"error":{"message":...,"type":...,"param":...,"code":...}}. `message` replaces the
// message of `status`.
std::string FormatOpenAiError(const absl::Status& status, absl::string_view message);

inline std::string FormatOpenAiError(const absl::Status& status) {
  return FormatOpenAiError(status, status.message());
}

}  // namespace caravan
