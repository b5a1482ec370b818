// The filters that iterate over their value.

#include <algorithm>

#include "absl/strings/numbers.h"
#include "server/chat/template/builtins.h"
#include "server/chat/template/operators.h"
#include "server/chat/template/serialization.h"
#include "server/chat/template/string_methods.h"
#include "server/chat/template/unicode.h"

namespace caravan::jinja {
namespace {

ValueSpan IterateSelf(const Call& call) {
  const ValueSpan elements = IterateValue(call.sandbox(), call.self());
  call.sandbox().ChargeSteps(elements.size());
  return elements;
}

// `path` is a key, or keys and indices separated by dots. None selects `value` itself. Unless
// `default_value` is None, it replaces an undefined result at each level.
Value GetItemByPath(Sandbox& sandbox, Value value, const Value& path,
                    const Value& default_value = Value::MakeNone()) {
  const auto select_item = [&](const Value& key) {
    value = GetItem(sandbox, value, key);
    if (value.is_undefined() && !default_value.is_none()) value = default_value;
  };
  if (!path.is_string()) {
    if (!path.is_none()) select_item(path);
    return value;
  }
  const Text text = path.text();
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(FindSubstring(sandbox, text.view(), ".", start), text.size());
    const Text key = text.GetSubstring(start, end);
    uint32_t index = 0;
    select_item(absl::SimpleAtoi(key.view(), &index) ? Value::FromInt(index)
                                                     : Value::FromText(key));
    start = end + 1;
  }
  return value;
}

Value FoldCase(Sandbox& sandbox, const Value& value, bool is_case_sensitive) {
  if (is_case_sensitive || !value.is_string()) return value;
  return Value::FromText(ConvertCase(sandbox, value.text(), CaseConversion::kLower));
}

// Pairs each element with its comparison key. The parameters at `parameter_index` and the next
// index are `case_sensitive` and `attribute`.
std::span<DictEntry> ComputeKeys(const Call& call, int parameter_index) {
  Sandbox& sandbox = call.sandbox();
  const ValueSpan elements = IterateSelf(call);
  const Value path = call.GetArgument(parameter_index + 1, Value::MakeNone());
  ArenaVector<DictEntry> entries(sandbox, elements.size());
  for (const Value& element : elements) {
    const Value key = GetItemByPath(sandbox, element, path);
    entries.Append({FoldCase(sandbox, key, call.GetBool(parameter_index)), element});
  }
  return entries.span();
}

ValueSpan ListEntryValues(Sandbox& sandbox, std::span<const DictEntry> entries) {
  ArenaVector<Value> values(sandbox, entries.size());
  for (const DictEntry& entry : entries) values.Append(entry.value);
  return values.span();
}

Value ApplySort(const Call& call) {
  const std::span<DictEntry> entries = ComputeKeys(call, 1);
  // Jinja2 compares lists of keys, so equal keys need no order.
  for (DictEntry& entry : entries) {
    entry.key = Value::FromElements({call.sandbox().CreateObject(entry.key), 1});
  }
  SortEntries(call.sandbox(), entries, /*is_descending=*/call.GetBool(0));
  return Value::FromElements(ListEntryValues(call.sandbox(), entries));
}

Value ApplyDictSort(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  if (call.self().type() != Type::kDict)
    ThrowTypeError("the value of dictsort", "dict", call.self());
  const absl::string_view sort_field = call.HasArgument(1) ? call.GetText(1).view() : "key";
  if (sort_field != "key" && sort_field != "value") {
    ThrowError("dictsort sorts by 'key' or 'value', not by '%s'", sort_field);
  }
  ArenaVector<DictEntry> entries(sandbox);
  for (const Value& item : ListItems(sandbox, call.self().dict())) {
    const Value& key = item.elements()[sort_field == "key" ? 0 : 1];
    entries.Append({FoldCase(sandbox, key, call.GetBool(0)), item});
  }
  SortEntries(sandbox, entries.span(), /*is_descending=*/call.GetBool(2));
  return Value::FromElements(ListEntryValues(sandbox, entries.span()));
}

Value ApplyUnique(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  Dict* const first_by_key = Dict::Create(sandbox);
  for (const auto& [key, element] : ComputeKeys(call, 0)) {
    if (first_by_key->FindValue(sandbox, key) == nullptr) first_by_key->AppendEntry(key, element);
  }
  return Value::MakeGenerator(sandbox, ListEntryValues(sandbox, first_by_key->entries()));
}

template <Operator kComparison>
Value FindExtremum(const Call& call) {
  const DictEntry* best = nullptr;
  for (const DictEntry& entry : ComputeKeys(call, 0)) {
    if (best == nullptr ||
        IsTruthy(ApplyOperator(call.sandbox(), kComparison, entry.key, best->key))) {
      best = &entry;
    }
  }
  return best == nullptr ? Value() : best->value;
}

Value ApplySum(const Call& call) {
  const Value path = call.GetArgument(0, Value::MakeNone());
  Value sum = call.GetArgument(1, Value::FromInt(0));
  for (const Value& element : IterateSelf(call)) {
    sum = ApplyOperator(call.sandbox(), Operator::kAdd, sum,
                        GetItemByPath(call.sandbox(), element, path));
  }
  return sum;
}

Value ApplyJoin(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  const ValueSpan elements = IterateSelf(call);
  ArenaVector<Value> parts(sandbox, elements.size());
  for (const Value& element : elements) {
    parts.Append(GetItemByPath(sandbox, element, call.GetArgument(1, Value::MakeNone())));
  }
  return Value::FromText(
      JoinValues(sandbox, ConvertToText(sandbox, call.GetArgument(0)), parts.span()));
}

Value ApplyFirst(const Call& call) {
  if (call.self().is_string()) return GetItem(call.sandbox(), call.self(), Value::FromInt(0));
  const ValueSpan elements = IterateValue(call.sandbox(), call.self());
  if (elements.empty()) return {};
  if (call.self().type() == Type::kGenerator)
    call.self().generator_elements() = elements.subspan(1);
  return elements.front();
}

Value ApplyLast(const Call& call) {
  if (call.self().is_string()) return GetItem(call.sandbox(), call.self(), Value::FromInt(-1));
  if (call.self().type() == Type::kGenerator) {
    ThrowTypeError("the value of last", "a sequence", call.self());
  }
  const ValueSpan elements = IterateValue(call.sandbox(), call.self());
  return elements.empty() ? Value() : elements.back();
}

Value ApplyReverse(const Call& call) {
  const Value& value = call.self();
  const Value none = Value::MakeNone();
  const Value sequence = value.is_string() ? value : Value::FromElements(IterateSelf(call));
  const Value reversed = GetSlice(call.sandbox(), sequence, none, none, Value::FromInt(-1));
  if (value.is_string() || value.type() == Type::kGenerator) return reversed;
  return Value::MakeGenerator(call.sandbox(), reversed.elements());
}

Value ApplyItems(const Call& call) {
  if (call.self().is_undefined()) return Value::MakeGenerator(call.sandbox(), {});
  if (call.self().type() != Type::kDict) ThrowTypeError("the value of items", "dict", call.self());
  return Value::MakeGenerator(call.sandbox(), ListItems(call.sandbox(), call.self().dict()));
}

Value ApplyLength(const Call& call) {
  return Value::FromInt(GetLength(call.sandbox(), call.self()));
}

// Removes the first positional argument, and returns it.
const Value& PopArgument(Arguments& arguments, absl::string_view description) {
  if (arguments.positional.empty()) ThrowError("the %s is missing", description);
  return std::exchange(arguments.positional, arguments.positional.subspan(1)).front();
}

Value MapAttribute(const Call& call) {
  const Value path = call.GetArgument(0);
  const Value default_value = call.GetArgument(1, Value::MakeNone());
  ArenaVector<Value> results(call.sandbox());
  for (const Value& element : IterateSelf(call)) {
    results.Append(GetItemByPath(call.sandbox(), element, path, default_value));
  }
  return Value::MakeGenerator(call.sandbox(), results.span());
}

Value ApplyMap(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  if (!IsTruthy(call.self())) return Value::MakeGenerator(sandbox, {});
  Arguments arguments = call.arguments();
  if (arguments.positional.empty()) {
    static constexpr Builtin kMapAttribute = {"map", MapAttribute, {"attribute", "default"}, 1};
    return CallBuiltin(sandbox, kMapAttribute, call.self(), arguments);
  }
  const Text name = ConvertToText(sandbox, PopArgument(arguments, "filter name of map"));
  const Builtin* const filter = FindFilter(name.view());
  ArenaVector<Value> results(sandbox);
  for (const Value& element : IterateSelf(call)) {
    if (filter == nullptr) ThrowError("there is no filter named '%s'", name.view());
    results.Append(CallBuiltin(sandbox, *filter, element, arguments));
  }
  return Value::MakeGenerator(sandbox, results.span());
}

// select, reject, selectattr and rejectattr.
template <bool kKeepsMatches, bool kHasAttribute>
Value FilterElements(const Call& call) {
  Sandbox& sandbox = call.sandbox();
  if (!IsTruthy(call.self())) return Value::MakeGenerator(sandbox, {});
  Arguments arguments = call.arguments();
  const Value path = kHasAttribute ? PopArgument(arguments, "attribute name") : Value::MakeNone();
  const Builtin* test = nullptr;
  if (!arguments.positional.empty()) {
    const Text name = ConvertToText(sandbox, PopArgument(arguments, "test name"));
    test = FindTest(name.view());
    if (test == nullptr) ThrowError("there is no test named '%s'", name.view());
  }
  ArenaVector<Value> results(sandbox);
  for (const Value& element : IterateSelf(call)) {
    const Value value = GetItemByPath(sandbox, element, path);
    const bool is_match = IsTruthy(test ? CallBuiltin(sandbox, *test, value, arguments) : value);
    if (is_match == kKeepsMatches) results.Append(element);
  }
  return Value::MakeGenerator(sandbox, results.span());
}

constexpr Builtin kCollectionFilters[] = {
    {"count", ApplyLength},
    {"dictsort", ApplyDictSort, {"case_sensitive", "by", "reverse"}},
    {"first", ApplyFirst},
    {"items", ApplyItems},
    {"join", ApplyJoin, {"d", "attribute"}},
    {"last", ApplyLast},
    {"length", ApplyLength},
    {"list",
     [](const Call& call) {
       return Value::FromElements(IterateValue(call.sandbox(), call.self()));
     }},
    {"map", ApplyMap, {}, Builtin::kVariadic},
    {"max", FindExtremum<Operator::kGreater>, {"case_sensitive", "attribute"}},
    {"min", FindExtremum<Operator::kLess>, {"case_sensitive", "attribute"}},
    {"reject", FilterElements<false, false>, {}, Builtin::kVariadic},
    {"rejectattr", FilterElements<false, true>, {}, Builtin::kVariadic},
    {"reverse", ApplyReverse},
    {"select", FilterElements<true, false>, {}, Builtin::kVariadic},
    {"selectattr", FilterElements<true, true>, {}, Builtin::kVariadic},
    {"sort", ApplySort, {"reverse", "case_sensitive", "attribute"}},
    {"sum", ApplySum, {"attribute", "start"}},
    {"unique", ApplyUnique, {"case_sensitive", "attribute"}},
};

}  // namespace

const Builtin* FindCollectionFilter(absl::string_view name) {
  return FindBuiltin(kCollectionFilters, name);
}

}  // namespace caravan::jinja
