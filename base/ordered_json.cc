#include "base/ordered_json.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/text.h"

namespace caravan {
namespace {

// Builds each container when it closes, so that no insertion searches or reallocates an object.
class OrderedJsonBuilder final : public OrderedJson::json_sax_t {
 public:
  bool null() override { return AddValue(nullptr); }
  bool boolean(bool value) override { return AddValue(value); }
  bool number_integer(int64_t value) override { return AddValue(value); }
  bool number_unsigned(uint64_t value) override { return AddValue(value); }
  bool number_float(double value, const std::string& /*text*/) override { return AddValue(value); }
  bool string(std::string& value) override { return AddValue(value); }
  bool binary(binary_t& value) override { return AddValue(value); }
  bool start_object(size_t /*size*/) override { return OpenContainer(); }
  bool start_array(size_t /*size*/) override { return OpenContainer(); }

  bool key(std::string& key) override {
    containers_.back().keys.push_back(key);
    return true;
  }

  bool end_array() override { return AddValue(CloseContainer().values); }

  bool end_object() override {
    auto [keys, values] = CloseContainer();
    OrderedJson::object_t members;
    members.reserve(keys.size());
    absl::flat_hash_map<absl::string_view, size_t> member_indices;
    for (size_t i = 0; i < keys.size(); ++i) {
      const auto [entry, is_new] = member_indices.emplace(keys[i], members.size());
      if (is_new) members.emplace_back(keys[i], nullptr);
      (members.begin() + entry->second)->second = std::move(values[i]);
    }
    return AddValue(std::move(members));
  }

  bool parse_error(size_t /*position*/, const std::string& /*last_token*/,
                   const OrderedJson::exception& error) override {
    // The message starts with an exception id in brackets, and ends with a token of any length.
    constexpr size_t kMaxMessageLength = 256;
    const absl::string_view message = error.what();
    status_ = InvalidArgument(
        "not valid JSON: %s",
        EscapeControlCharacters(message.substr(message.find("] ") + 2, kMaxMessageLength)));
    return false;
  }

  absl::StatusOr<OrderedJson> TakeResult() {
    RETURN_IF_ERROR(status_);
    return std::move(containers_.front().values.front());
  }

 private:
  struct Container {
    std::vector<std::string> keys;  // Empty for an array.
    OrderedJson::array_t values;
  };

  bool AddValue(OrderedJson value) {
    containers_.back().values.push_back(std::move(value));
    return true;
  }

  bool OpenContainer() {
    // Copying or serializing a value recurses.
    constexpr size_t kMaxDepth = 100;
    if (containers_.size() > kMaxDepth) {
      status_ = InvalidArgument("nested more than %d levels deep", kMaxDepth);
    }
    containers_.emplace_back();
    return status_.ok();
  }

  Container CloseContainer() {
    Container container = std::move(containers_.back());
    containers_.pop_back();
    return container;
  }

  std::vector<Container> containers_{1};  // The first receives the root value.
  absl::Status status_;
};

}  // namespace

absl::StatusOr<OrderedJson> ParseOrderedJson(absl::string_view text) {
  OrderedJsonBuilder builder;
  OrderedJson::sax_parse(text.begin(), text.end(), &builder);
  return builder.TakeResult();
}

int64_t EstimateOrderedJsonBytes(absl::string_view text) {
  // The lexer has two growing copies of a string, and the result has a third.
  constexpr int64_t kBytesPerTextByte = 6;
  // A value or a key, with its heap object and its entries in growing arrays.
  constexpr int64_t kBytesPerElement = 128;
  int64_t num_elements = 2;
  bool is_in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (byte == '\\') ++i;
    if (byte == '"') is_in_string = !is_in_string;
    if (!is_in_string && (byte == ',' || byte == ':' || byte == '[' || byte == '{')) ++num_elements;
  }
  return kBytesPerTextByte * std::ssize(text) + kBytesPerElement * num_elements;
}

}  // namespace caravan
