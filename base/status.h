#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#define RETURN_IF_ERROR(expression)                                                              \
  do {                                                                                           \
    if (absl::Status caravan_status = (expression); !caravan_status.ok()) return caravan_status; \
  } while (false)

#define CARAVAN_CONCAT_INNER(a, b) a##b
#define CARAVAN_CONCAT(a, b) CARAVAN_CONCAT_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define CARAVAN_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSIGN_OR_RETURN(target, expression) \
  CARAVAN_ASSIGN_OR_RETURN(CARAVAN_CONCAT(result_, __LINE__), target, expression)

namespace caravan {

template <typename... Args>
absl::Status InvalidArgument(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// Prefixes an error's message with "context: ".
inline absl::Status WithContext(absl::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace caravan
