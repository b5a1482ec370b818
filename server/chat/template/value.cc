#include "server/chat/template/value.h"

#include <algorithm>
#include <array>
#include <utility>

namespace caravan::jinja {
namespace {

std::partial_ordering CompareNumbers(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_integral()) return left.integer() <=> right.integer();
  // On x86-64 and AArch64, a long double represents every 64-bit integer exactly.
  const auto convert_to_long_double = [](const Value& value) -> long double {
    return value.is_integral() ? static_cast<long double>(value.integer()) : value.number();
  };
  return convert_to_long_double(left) <=> convert_to_long_double(right);
}

bool AreTextsEqual(Sandbox& sandbox, Text left, Text right) {
  if (left.size() != right.size()) return false;
  sandbox.ChargeBytes(left.size());
  return left.view() == right.view();
}

bool AreDictsEqual(Sandbox& sandbox, const Dict& left, const Dict& right) {
  return left.entries().size() == right.entries().size() &&
         std::ranges::all_of(left.entries(), [&](const DictEntry& entry) {
           const Value* const value = right.FindValue(sandbox, entry.key);
           return value != nullptr && AreEqual(sandbox, entry.value, *value);
         });
}

}  // namespace

Value Value::MakeUndefined(Text name) {
  Value result;
  result.text_ = name;
  return result;
}

Value Value::FromBool(bool value) {
  Value result(Type::kBool);
  result.integer_ = value;
  return result;
}

Value Value::FromInt(Integer value) {
  Value result(Type::kInt);
  result.integer_ = value;
  return result;
}

Value Value::FromFloat(double value) {
  Value result(Type::kFloat);
  result.float_ = value;
  return result;
}

Value Value::FromText(Text text, bool is_markup) {
  Value result(Type::kString);
  result.text_ = text;
  result.is_markup_ = is_markup;
  return result;
}

Value Value::FromElements(ValueSpan elements, Type type) {
  Value result(type);
  result.elements_ = {elements.data(), elements.size()};
  return result;
}

Value Value::MakeGenerator(Sandbox& sandbox, ValueSpan elements) {
  Value result(Type::kGenerator);
  result.generator_elements_ = sandbox.CreateObject(elements);
  return result;
}

Value Value::FromDict(Dict* dict, Type type) {
  Value result(type);
  result.dict_ = dict;
  return result;
}

Value Value::FromLoop(Loop* loop) {
  Value result(Type::kLoop);
  result.loop_ = loop;
  return result;
}

Value Value::FromClosure(const Closure* closure) {
  Value result(Type::kMacro);
  result.closure_ = closure;
  return result;
}

Value Value::FromBuiltin(const Builtin* builtin, const Value* self) {
  Value result(Type::kBuiltin);
  result.method_ = {builtin, self};
  return result;
}

bool Value::IsSameObject(const Value& other) const {
  if (type_ != other.type_) return false;
  switch (type_) {
    case Type::kUndefined:
      return false;
    case Type::kNone:
      return true;
    case Type::kBool:
    case Type::kInt:
    case Type::kFloat:
      return std::is_eq(CompareNumbers(*this, other));
    case Type::kString:
      return text_.view().data() == other.text_.view().data() && text_.size() == other.text_.size();
    case Type::kGenerator:
      return generator_elements_ == other.generator_elements_;
    case Type::kDict:
    case Type::kNamespace:
      return dict_ == other.dict_;
    case Type::kLoop:
      return loop_ == other.loop_;
    case Type::kMacro:
      return closure_ == other.closure_;
    case Type::kBuiltin:
      return method_.builtin == other.method_.builtin && method_.self == other.method_.self;
    default:
      return elements_.data == other.elements_.data && elements_.size == other.elements_.size;
  }
}

DictEntry* Dict::FindEntry(Sandbox& sandbox, const Value& key) const {
  if (key.type() == Type::kList || key.type() == Type::kDict) {
    ThrowTypeError("a key", "hashable", key);
  }
  sandbox.ChargeSteps(entries_.size() / 8);
  for (DictEntry& entry : entries_.span()) {
    if (key.is_string()
            ? entry.key.is_string() && AreTextsEqual(sandbox, entry.key.text(), key.text())
            : AreEqual(sandbox, entry.key, key)) {
      return &entry;
    }
  }
  return nullptr;
}

const Value* Dict::FindValue(Sandbox& sandbox, const Value& key) const {
  const DictEntry* const entry = FindEntry(sandbox, key);
  return entry == nullptr ? nullptr : &entry->value;
}

void Dict::SetValue(Sandbox& sandbox, const Value& key, const Value& value) {
  DictEntry* const entry = FindEntry(sandbox, key);
  if (entry == nullptr) return AppendEntry(key, value);
  entry->value = value;
}

absl::string_view GetTypeName(const Value& value) {
  static constexpr std::array kNames = {"Undefined", "NoneType",    "bool",      "int",
                                        "float",     "str",         "list",      "tuple",
                                        "range",     "dict view",   "generator", "dict",
                                        "Namespace", "LoopContext", "Macro",     "function"};
  static_assert(kNames.size() == std::to_underlying(Type::kBuiltin) + 1);
  return kNames[std::to_underlying(value.type())];
}

void CheckIsDefined(const Value& value) {
  if (!value.is_undefined()) return;
  if (value.text().empty()) ThrowError("an element or a conditional expression is undefined");
  ThrowError("'%s' is undefined", value.text().view());
}

void ThrowTypeError(absl::string_view subject, absl::string_view expected, const Value& value) {
  CheckIsDefined(value);
  ThrowError("%s must be %s, not %s", subject, expected, GetTypeName(value));
}

bool IsTruthy(const Value& value) {
  if (value.is_integral()) return value.integer() != 0;
  if (value.is_number()) return value.number() != 0;
  if (value.is_string()) return !value.text().empty();
  if (value.has_elements()) return !value.elements().empty();
  if (value.type() == Type::kDict) return !value.dict().entries().empty();
  return !value.is_undefined() && !value.is_none();
}

bool IsIterable(const Value& value) {
  return value.is_undefined() || (value.type() >= Type::kString && value.type() <= Type::kDict);
}

bool AreEqual(Sandbox& sandbox, const Value& left, const Value& right) {
  const Sandbox::DepthGuard guard(sandbox);
  if (left.is_number() && right.is_number()) return std::is_eq(CompareNumbers(left, right));
  if (left.type() != right.type()) return false;
  if (left.is_string()) return AreTextsEqual(sandbox, left.text(), right.text());
  if (left.is_undefined() || left.IsSameObject(right)) return true;
  if (left.type() == Type::kDict) return AreDictsEqual(sandbox, left.dict(), right.dict());
  const auto are_equal = [&](const Value& a, const Value& b) { return AreEqual(sandbox, a, b); };
  return left.has_elements() && std::ranges::equal(left.elements(), right.elements(), are_equal);
}

std::partial_ordering CompareValues(Sandbox& sandbox, const Value& left, const Value& right) {
  const Sandbox::DepthGuard guard(sandbox);
  if (left.is_number() && right.is_number()) return CompareNumbers(left, right);
  if (left.is_string() && right.is_string()) {
    sandbox.ChargeBytes(std::min(left.text().size(), right.text().size()));
    return left.text().view().compare(right.text().view()) <=> 0;
  }
  if (left.type() != right.type() || (left.type() != Type::kList && left.type() != Type::kTuple)) {
    CheckIsDefined(left);
    CheckIsDefined(right);
    ThrowError("%s and %s have no order", GetTypeName(left), GetTypeName(right));
  }
  const ValueSpan a = left.elements();
  const ValueSpan b = right.elements();
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if (!AreEqual(sandbox, a[i], b[i])) return CompareValues(sandbox, a[i], b[i]);
  }
  return a.size() <=> b.size();
}

size_t GetLength(Sandbox& sandbox, const Value& value) {
  if (value.is_string()) return CountCharacters(sandbox, value.text().view());
  if (value.has_elements()) return value.elements().size();
  if (value.type() == Type::kDict) return value.dict().entries().size();
  if (!value.is_undefined()) ThrowError("%s has no length", GetTypeName(value));
  return 0;
}

ValueSpan IterateValue(Sandbox& sandbox, const Value& value) {
  if (!IsIterable(value)) ThrowError("%s is not iterable", GetTypeName(value));
  if (value.has_elements()) return value.elements();
  if (value.type() == Type::kGenerator) return std::exchange(value.generator_elements(), {});
  ArenaVector<Value> elements(sandbox, GetLength(sandbox, value));
  if (value.is_string()) {
    for (const Text character : Characters(sandbox, value.text())) {
      elements.Append(Value::FromText(character));
    }
  } else if (value.type() == Type::kDict) {
    for (const DictEntry& entry : value.dict().entries()) elements.Append(entry.key);
  }
  return elements.span();
}

ValueSpan ListItems(Sandbox& sandbox, const Dict& dict) {
  ArenaVector<Value> items(sandbox, dict.entries().size());
  for (const auto& [key, value] : dict.entries()) {
    items.Append(Value::FromElements(*sandbox.CreateObject(std::array{key, value}), Type::kTuple));
  }
  return items.span();
}

void SortEntries(Sandbox& sandbox, std::span<DictEntry> entries, bool is_descending) {
  const auto is_ordered_before = [&](const DictEntry& a, const DictEntry& b) {
    const std::partial_ordering order = CompareValues(sandbox, a.key, b.key);
    return is_descending ? std::is_gt(order) : std::is_lt(order);
  };
  // A bottom-up merge sort. std::stable_sort allocates outside the arena, and may read out of
  // bounds if a key is NaN.
  ArenaVector<DictEntry> copy(sandbox, entries.size());
  for (size_t run_size = 1; run_size < entries.size(); run_size *= 2) {
    copy.Clear();
    copy.AppendRange(entries);
    const auto source = copy.span().begin();
    for (size_t start = 0; start < entries.size(); start += 2 * run_size) {
      const size_t middle = std::min(start + run_size, entries.size());
      const size_t end = std::min(middle + run_size, entries.size());
      std::merge(source + start, source + middle, source + middle, source + end,
                 entries.begin() + start, is_ordered_before);
    }
  }
}

}  // namespace caravan::jinja
