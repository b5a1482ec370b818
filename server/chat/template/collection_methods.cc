// The methods of dict, list and tuple that do not modify their object.

#include <algorithm>

#include "server/chat/template/builtins.h"

namespace caravan::jinja {
namespace {

Value GetDictValue(const Call& call) {
  const Value* const value = call.self().dict().FindValue(call.sandbox(), call.GetArgument(0));
  return value != nullptr ? *value : call.GetArgument(1, Value::MakeNone());
}

template <Value DictEntry::* kField>
Value ListDictField(const Call& call) {
  const std::span<const DictEntry> entries = call.self().dict().entries();
  ArenaVector<Value> values(call.sandbox(), entries.size());
  for (const DictEntry& entry : entries) values.Append(entry.*kField);
  return Value::FromElements(values.span(), Type::kDictView);
}

Value ListDictItems(const Call& call) {
  return Value::FromElements(ListItems(call.sandbox(), call.self().dict()), Type::kDictView);
}

// Dictionaries and lists are immutable, so a copy can share their storage.
Value CopyCollection(const Call& call) { return call.self(); }

auto MakeArgumentMatcher(const Call& call) {
  return [&call](const Value& element) {
    return AreEqual(call.sandbox(), element, call.GetArgument(0));
  };
}

Value CountElements(const Call& call) {
  return Value::FromInt(std::ranges::count_if(call.self().elements(), MakeArgumentMatcher(call)));
}

Value FindElementIndex(const Call& call) {
  const ValueSpan elements = call.self().elements();
  const auto match = std::ranges::find_if(elements, MakeArgumentMatcher(call));
  if (match == elements.end()) {
    ThrowError("the argument of index is not among the %d elements", elements.size());
  }
  return Value::FromInt(match - elements.begin());
}

constexpr Builtin kDictMethods[] = {
    {"copy", CopyCollection},
    {"get", GetDictValue, {"key", "default"}, 1},
    {"items", ListDictItems},
    {"keys", ListDictField<&DictEntry::key>},
    {"values", ListDictField<&DictEntry::value>},
};

constexpr Builtin kSequenceMethods[] = {
    {"copy", CopyCollection},
    {"count", CountElements, {"value"}, 1},
    {"index", FindElementIndex, {"value"}, 1},
};

}  // namespace

const Builtin* FindCollectionMethod(Type type, absl::string_view name) {
  if (type == Type::kDict) return FindBuiltin(kDictMethods, name);
  const bool is_sequence = type == Type::kList || type == Type::kTuple || type == Type::kRange;
  return is_sequence ? FindBuiltin(kSequenceMethods, name) : nullptr;
}

}  // namespace caravan::jinja
