#include "server/api/openai/field_reader.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_join.h"
#include "base/ordered_json.h"
#include "base/status.h"
#include "server/api/openai/error.h"

namespace caravan {
namespace {

// The maximum length of a client's key or value in an error message.
constexpr size_t kMaxQuotedBytes = 120;

}  // namespace

absl::Status FieldReader::ReadBody(absl::string_view body, Visitor read_members) {
  const absl::StatusOr<OrderedJson> json = ParseOrderedJson(body);
  if (!json.ok()) return InvalidArgument("the body is %s", json.status().message());
  if (!json->is_object()) {
    return InvalidArgument("the body must be a JSON object, but its type is %s", json->type_name());
  }
  absl::Status status;
  FieldReader(*json, status, /*parent=*/nullptr, /*key=*/"", /*index=*/-1).ReadObject(read_members);
  return status;
}

FieldReader FieldReader::operator[](absl::string_view key) {
  static const OrderedJson kNull;
  known_keys_.push_back(key);
  const auto member = json_.find(std::string_view(key.data(), key.size()));
  return {member == json_.end() ? kNull : *member, status_, this, key, /*index=*/-1};
}

bool FieldReader::is_null() const { return json_.is_null(); }
bool FieldReader::is_string() const { return json_.is_string(); }
bool FieldReader::is_array() const { return json_.is_array(); }

std::string FieldReader::GetPath() const {
  if (parent_ == nullptr) return "";
  const std::string parent_path = parent_->GetPath();
  if (index_ >= 0) return absl::StrCat(parent_path, "[", index_, "]");
  return absl::StrCat(parent_path, parent_path.empty() ? "" : ".", key_.substr(0, kMaxQuotedBytes));
}

void FieldReader::ReadObject(Visitor read_members) {
  if (json_.is_object()) read_members(*this);
  ReadMembers([this](absl::string_view key, FieldReader& member) {
    if (!member.is_null() && !std::ranges::contains(known_keys_, key)) {
      member.SetError("is not a supported field");
    }
  });
}

void FieldReader::ReadElements(Visitor read_element) {
  if (is_null()) return;
  if (!is_array()) return SetTypeError("an array");
  for (int index = 0; index < json_.size() && status_.ok(); ++index) {
    FieldReader element(json_[index], status_, this, /*key=*/"", index);
    element.is_null() ? element.SetError("must not be null") : read_element(element);
  }
}

void FieldReader::ReadMembers(
    absl::FunctionRef<void(absl::string_view key, FieldReader&)> read_member) {
  if (is_null()) return;
  if (!json_.is_object()) return SetTypeError("an object");
  for (const auto& [key, value] : json_.get_ref<const OrderedJson::object_t&>()) {
    if (!status_.ok()) return;
    FieldReader member(value, status_, this, key, /*index=*/-1);
    read_member(key, member);
  }
}

void FieldReader::ReadValue(bool& destination) {
  if (is_null()) return;
  if (!json_.is_boolean()) return SetTypeError("true or false");
  destination = json_.get<bool>();
}

void FieldReader::ReadValue(int& destination) {
  if (is_null()) return;
  // Every int is exact as a double. Some clients serialize 64 as 64.0.
  const double number = json_.is_number() ? json_.get<double>() : NAN;
  if (number != std::floor(number) || std::abs(number) > std::numeric_limits<int>::max()) {
    return SetTypeError("a 32-bit integer");
  }
  destination = static_cast<int>(number);
}

void FieldReader::ReadValue(uint64_t& destination) {
  if (is_null()) return;
  if (!json_.is_number_integer()) return SetTypeError("a 64-bit integer");
  destination = json_.get<uint64_t>();
}

void FieldReader::ReadValue(float& destination) {
  if (is_null()) return;
  if (!json_.is_number() || std::abs(json_.get<double>()) > std::numeric_limits<float>::max()) {
    return SetTypeError("a number in the range of a float");
  }
  destination = json_.get<float>();
}

void FieldReader::ReadValue(std::string& destination) {
  if (is_null()) return;
  if (!is_string()) return SetTypeError("a string");
  destination = json_.get_ref<const std::string&>();
}

void FieldReader::ReadJsonText(std::string& destination) {
  if (is_null() || is_string()) return ReadValue(destination);
  if (!json_.is_object()) return SetTypeError("an object");
  destination = json_.dump();
}

FieldReader& FieldReader::RequireValue() {
  if (is_null()) SetError("is missing");
  return *this;
}

void FieldReader::RequireOneOf(std::initializer_list<absl::string_view> json_literals) {
  const auto equals_value = [this](absl::string_view literal) {
    return json_ == ParseOrderedJson(literal).value();
  };
  if (is_null() || std::ranges::any_of(json_literals, equals_value)) return;
  SetError(absl::StrCat("is ", FormatValue(), ", but only ", absl::StrJoin(json_literals, " or "),
                        " is supported"));
}

void FieldReader::RequireEmpty(absl::string_view explanation) {
  if (is_string() ? json_.get_ref<const std::string&>().empty() : json_.empty()) return;
  SetError(absl::StrCat("is not supported", explanation.empty() ? "" : "; ", explanation));
}

void FieldReader::SetError(absl::string_view problem) {
  if (!status_.ok()) return;
  const std::string path = GetPath();
  status_ = AttachErrorDetails(InvalidArgument("%s %s", path, problem), path);
}

void FieldReader::SetTypeError(absl::string_view expected) {
  SetError(absl::StrCat("must be ", expected, ", not ", FormatValue()));
}

std::string FieldReader::FormatValue() const {
  if (json_.is_structured()) return absl::StrCat("an ", json_.type_name());
  const std::string text = json_.dump();
  return text.size() <= kMaxQuotedBytes ? text : text.substr(0, kMaxQuotedBytes) + "...";
}

}  // namespace caravan
