#include "base/json_node.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"

namespace caravan {
namespace {

// Every int is exact as a double, so the comparisons cannot overflow or round into the range.
bool IsIntegralInRange(const Json& json, int min, int max) {
  if (!json.is_number()) return false;
  const double number = json.get<double>();
  return number == std::floor(number) && number >= min && number <= max;
}

std::string FormatIntegerRange(int min, int max) {
  return absl::StrFormat("an integer from %d to %d", min, max);
}

}  // namespace

JsonNode JsonNode::operator[](absl::string_view key) const {
  return JsonNode(GetMemberOrNull(*json_, key), absl::StrCat(path_, path_.empty() ? "" : ".", key));
}

bool JsonNode::is_null() const { return json_->is_null(); }

absl::StatusOr<bool> JsonNode::GetBool(std::optional<bool> default_value) const {
  if (is_null() && default_value) return *default_value;
  if (!json_->is_boolean()) return MakeExpectedError("true or false");
  return json_->get<bool>();
}

absl::StatusOr<absl::string_view> JsonNode::GetString(
    std::optional<absl::string_view> default_value) const {
  if (is_null() && default_value) return *default_value;
  if (!json_->is_string()) return MakeExpectedError("a string");
  return absl::string_view(json_->get_ref<const std::string&>());
}

absl::StatusOr<int> JsonNode::GetInt(int min, int max, std::optional<int> default_value) const {
  if (json_->is_number_float()) return MakeExpectedError(FormatIntegerRange(min, max));
  return GetIntegralNumber(min, max, default_value);
}

absl::StatusOr<int> JsonNode::GetIntegralNumber(int min, int max,
                                                std::optional<int> default_value) const {
  if (is_null() && default_value) return *default_value;
  if (!IsIntegralInRange(*json_, min, max)) return MakeExpectedError(FormatIntegerRange(min, max));
  return json_->get<int>();
}

absl::StatusOr<float> JsonNode::GetPositiveFloat(std::optional<float> default_value) const {
  if (is_null() && default_value) return *default_value;
  const float number = json_->is_number() ? json_->get<float>() : 0;
  if (number <= 0 || !std::isnormal(number)) {
    return MakeExpectedError("a positive number in the range of a float");
  }
  return number;
}

absl::StatusOr<std::vector<JsonNode>> JsonNode::GetArrayElements() const {
  if (!json_->is_array()) return MakeExpectedError("an array");
  std::vector<JsonNode> elements;
  elements.reserve(json_->size());
  for (const Json& element : *json_) {
    elements.emplace_back(element, absl::StrCat(path_, "[", elements.size(), "]"));
  }
  return elements;
}

absl::Status JsonNode::CheckIsObject() const {
  return json_->is_object() ? absl::OkStatus() : MakeExpectedError("an object");
}

absl::Status JsonNode::CheckKeys(std::initializer_list<absl::string_view> supported_keys) const {
  RETURN_IF_ERROR(CheckIsObject());
  for (const auto& [key, value] : json_->get_ref<const Json::object_t&>()) {
    if (!std::ranges::contains(supported_keys, absl::string_view(key))) {
      return MakeError("the option \"%s\" is not supported", key);
    }
  }
  return absl::OkStatus();
}

absl::Status JsonNode::CheckNullOrEquals(const Json& supported_value) const {
  if (is_null() || *json_ == supported_value) return absl::OkStatus();
  return InvalidArgument("%s is %s, but only %s is supported", path_, FormatValue(),
                         JsonNode(supported_value).FormatValue());
}

std::string JsonNode::FormatValue() const {
  constexpr size_t kMaxLength = 120;
  if (json_->is_structured()) return absl::StrCat("an ", json_->type_name());
  const std::string text =
      json_->dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

absl::Status JsonNode::MakeExpectedError(absl::string_view expected) const {
  if (path_.empty()) return InvalidArgument("expected %s, not %s", expected, FormatValue());
  if (is_null()) return InvalidArgument("%s is missing", path_);
  return InvalidArgument("%s must be %s, not %s", path_, expected, FormatValue());
}

absl::Status JsonNode::MakeUnsupportedError() const {
  return MakeError("%s is not supported", FormatValue());
}

}  // namespace caravan
