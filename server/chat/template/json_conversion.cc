#include "server/chat/template/json_conversion.h"

#include "base/utf8.h"
#include "nlohmann/json.hpp"

namespace caravan::jinja {
namespace {

using OrderedJson = nlohmann::ordered_json;

Value ConvertJsonString(Sandbox& sandbox, const std::string& text) {
  if (const absl::Status status = CheckUtf8("a string", text); !status.ok()) {
    ThrowError("%s", status.message());
  }
  return Value::FromText(Text::FromView(sandbox, text, Origin::kCaller));
}

Value ConvertJsonValue(Sandbox& sandbox, const OrderedJson& json, int depth) {
  constexpr int kMaxJsonDepth = 100;
  if (depth > kMaxJsonDepth)
    ThrowError("a value is nested more than %d levels deep", kMaxJsonDepth);
  if (json.is_string()) return ConvertJsonString(sandbox, json.get_ref<const std::string&>());
  if (json.is_boolean()) return Value::FromBool(json.get<bool>());
  if (json.is_number_unsigned()) return Value::FromInt(json.get<uint64_t>());
  if (json.is_number_integer()) return Value::FromInt(json.get<int64_t>());
  if (json.is_number_float()) return Value::FromFloat(json.get<double>());
  if (json.is_array()) {
    ArenaVector<Value> elements(sandbox, json.size());
    for (const OrderedJson& element : json) {
      elements.Append(ConvertJsonValue(sandbox, element, depth + 1));
    }
    return Value::FromElements(elements.span());
  }
  if (!json.is_object()) return Value::MakeNone();
  Dict* const dict = Dict::Create(sandbox, json.size());
  for (const auto& [key, member] : json.get_ref<const OrderedJson::object_t&>()) {
    dict->AppendEntry(ConvertJsonString(sandbox, key),
                      ConvertJsonValue(sandbox, member, depth + 1));
  }
  return Value::FromDict(dict);
}

}  // namespace

Value ConvertFromJson(Sandbox& sandbox, const OrderedJson& json) {
  return ConvertJsonValue(sandbox, json, /*depth=*/0);
}

}  // namespace caravan::jinja
