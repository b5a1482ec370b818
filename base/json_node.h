#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/status.h"
#include "nlohmann/json_fwd.hpp"

namespace caravan {

// A view of one JSON value and its path in the document, with validating getters. The document must
// outlive the node. An absent member is equivalent to null, as in Hugging Face's libraries.
//
// Every error is INVALID_ARGUMENT and starts with the path:
//
//   rope_scaling.factor is missing
//   added_tokens[1].id must be an integer from 0 to 799, not 800
class JsonNode {
 public:
  explicit JsonNode(const nlohmann::json& json, std::string path = "")
      : json_(&json), path_(std::move(path)) {}

  // Returns a null node if the member is absent or this node is not an object.
  JsonNode operator[](absl::string_view key) const;

  const nlohmann::json& json() const { return *json_; }
  bool is_null() const;

  // A null node yields `default_value`, and is an error if there is none.
  absl::StatusOr<bool> GetBool(std::optional<bool> default_value = {}) const;
  absl::StatusOr<absl::string_view> GetString(
      std::optional<absl::string_view> default_value = {}) const;
  absl::StatusOr<int> GetInt(int min, int max, std::optional<int> default_value = {}) const;

  // Like GetInt, but also accepts a floating-point literal with an integral value, such as 64.0.
  absl::StatusOr<int> GetIntegralNumber(int min, int max,
                                        std::optional<int> default_value = {}) const;

  // Rejects values that overflow a float or are subnormal.
  absl::StatusOr<float> GetPositiveFloat(std::optional<float> default_value = {}) const;

  absl::StatusOr<std::vector<JsonNode>> GetArrayElements() const;

  absl::Status CheckIsObject() const;

  // Fails unless this node is an object whose keys are all in `supported_keys`.
  absl::Status CheckKeys(std::initializer_list<absl::string_view> supported_keys) const;

  // Fails unless this node is null or equals `supported_value`.
  absl::Status CheckNullOrEquals(const nlohmann::json& supported_value) const;

  // Formats the value for an error message, as one line of bounded length.
  std::string FormatValue() const;

  // "PATH must be `expected`, not VALUE", or "PATH is missing" if this node is null.
  absl::Status MakeExpectedError(absl::string_view expected) const;

  // "PATH: VALUE is not supported".
  absl::Status MakeUnsupportedError() const;

  // "PATH: MESSAGE".
  template <typename... Args>
  absl::Status MakeError(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    const absl::Status error = InvalidArgument(format, args...);
    return path_.empty() ? error : WithContext(path_, error);
  }

 private:
  const nlohmann::json* json_;
  std::string path_;  // Empty for the root.
};

}  // namespace caravan
