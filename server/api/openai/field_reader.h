#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "nlohmann/json_fwd.hpp"

namespace caravan {

// Reads one value of a request's JSON body. A null value is equivalent to an absent member, and
// leaves the destination unchanged. The first error is stored in the status that all readers of a
// body share, with the value's path as its `param`. A reader must not outlive its parent.
class FieldReader {
 public:
  using Visitor = absl::FunctionRef<void(FieldReader&)>;

  // Parses `body`, and calls ReadObject on its root.
  static absl::Status ReadBody(absl::string_view body, Visitor read_members);

  // Marks the member `key`, which must be a literal, as known.
  FieldReader operator[](absl::string_view key);

  bool is_null() const;
  bool is_string() const;
  bool is_array() const;
  const nlohmann::ordered_json& json() const { return json_; }
  std::string GetPath() const;

  // Calls `read_members` unless the value is null, and then rejects each member that is neither
  // known nor null.
  void ReadObject(Visitor read_members);
  // For an array, whose elements must not be null.
  void ReadElements(Visitor read_element);
  // For an object with arbitrary keys.
  void ReadMembers(absl::FunctionRef<void(absl::string_view key, FieldReader&)> read_member);

  void ReadValue(bool& destination);
  void ReadValue(int& destination);
  void ReadValue(float& destination);
  void ReadValue(std::string& destination);
  // Converts a negative integer to its two's complement.
  void ReadValue(uint64_t& destination);

  template <typename T>
  void ReadValue(std::optional<T>& destination) {
    if (!is_null()) ReadValue(destination.emplace());
  }

  template <typename T>
  void ReadValue(std::vector<T>& destination) {
    ReadElements([&](FieldReader& element) { element.ReadValue(destination.emplace_back()); });
  }

  // Serializes an object with its members in order, or copies a string that contains JSON.
  void ReadJsonText(std::string& destination);

  // Rejects null.
  FieldReader& RequireValue();
  // Rejects a value that is neither null nor among `json_literals`, such as {"false"}.
  void RequireOneOf(std::initializer_list<absl::string_view> json_literals);
  // Rejects every value except null and an empty string, array or object.
  void RequireEmpty(absl::string_view explanation = "");

  // The message is the path, a space and `problem`.
  void SetError(absl::string_view problem);
  // "PATH must be `expected`, not VALUE".
  void SetTypeError(absl::string_view expected);

 private:
  FieldReader(const nlohmann::ordered_json& json, absl::Status& status, const FieldReader* parent,
              absl::string_view key, int index)
      : json_(json), status_(status), parent_(parent), key_(key), index_(index) {}

  std::string FormatValue() const;

  const nlohmann::ordered_json& json_;
  absl::Status& status_;
  const FieldReader* const parent_;  // Null for the root.
  const absl::string_view key_;
  const int index_;  // In the parent array, or -1.
  std::vector<absl::string_view> known_keys_;
};

}  // namespace caravan
