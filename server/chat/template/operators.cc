#include "server/chat/template/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "server/chat/template/builtins.h"
#include "server/chat/template/serialization.h"
#include "server/chat/template/string_formatting.h"

namespace caravan::jinja {
namespace {

using enum Operator;

// Integers stay below 2**126 in magnitude, so that no sum, negation or quotient overflows.
Integer CheckIntegerRange(Integer value, bool has_overflowed = false) {
  constexpr Integer kLimit = Integer{1} << 126;
  if (has_overflowed || value >= kLimit || value <= -kLimit) {
    ThrowError("an integer exceeds the limit of 126 bits");
  }
  return value;
}

Integer MultiplyIntegers(Integer left, Integer right) {
  Integer product = 0;
  const bool has_overflowed = __builtin_mul_overflow(left, right, &product);
  return CheckIntegerRange(product, has_overflowed);
}

Integer ComputeIntegerPower(Sandbox& sandbox, Integer base, Integer exponent) {
  Integer power = 1;
  for (; exponent > 0; --exponent) {
    sandbox.ChargeSteps(1);
    power = MultiplyIntegers(power, base);
  }
  return power;
}

// Python rounds a quotient toward negative infinity, so a remainder has the divisor's sign.
template <typename T>
T AdjustRemainder(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

Integer ApplyToIntegers(Sandbox& sandbox, Operator op, Integer left, Integer right) {
  if (op == kAdd) return CheckIntegerRange(left + right);
  if (op == kSubtract) return CheckIntegerRange(left - right);
  if (op == kMultiply) return MultiplyIntegers(left, right);
  if (op == kPower) return ComputeIntegerPower(sandbox, left, right);
  const Integer remainder = AdjustRemainder(left % right, right);
  return op == kModulo ? remainder : (left - remainder) / right;
}

double ApplyToFloats(Sandbox& sandbox, Operator op, double left, double right) {
  if (op == kAdd) return left + right;
  if (op == kSubtract) return left - right;
  if (op == kMultiply) return left * right;
  if (op == kDivide) return left / right;
  if (op == kPower) {
    const double power = std::pow(left, right);
    if (!std::isfinite(power)) ThrowError("%g ** %g is not a finite real number", left, right);
    return power;
  }
  sandbox.ChargeSteps(64);  // The time of fmod is proportional to the difference of the exponents.
  const double remainder = AdjustRemainder(std::fmod(left, right), right);
  if (op == kModulo) return std::copysign(remainder, right);
  return std::copysign(std::round((left - remainder) / right), left / right);
}

Value ApplyToNumbers(Sandbox& sandbox, Operator op, const Value& left, const Value& right) {
  if ((op == kDivide || op == kFloorDivide || op == kModulo) && !IsTruthy(right)) {
    ThrowError("the right operand of %s is zero", GetOperatorSymbol(op));
  }
  const bool has_integer_result = left.is_integral() && right.is_integral() && op != kDivide &&
                                  (op != kPower || right.integer() >= 0);
  return has_integer_result
             ? Value::FromInt(ApplyToIntegers(sandbox, op, left.integer(), right.integer()))
             : Value::FromFloat(ApplyToFloats(sandbox, op, left.number(), right.number()));
}

bool IsListOrTuple(const Value& value) {
  return value.type() == Type::kList || value.type() == Type::kTuple;
}

Value AddStrings(Sandbox& sandbox, const Value& left, const Value& right) {
  const bool is_markup = left.is_markup() || right.is_markup();
  const auto get_text = [&](const Value& value) {
    return is_markup ? EscapeHtml(sandbox, value).text() : value.text();
  };
  return Value::FromText(TextBuilder::Concatenate(sandbox, get_text(left), get_text(right)),
                         is_markup);
}

Value AddSequences(Sandbox& sandbox, const Value& left, const Value& right) {
  ArenaVector<Value> elements(sandbox, left.elements().size() + right.elements().size());
  elements.AppendRange(left.elements());
  elements.AppendRange(right.elements());
  return Value::FromElements(elements.span(), left.type());
}

Value RepeatSequence(Sandbox& sandbox, const Value& sequence, int64_t count) {
  if (sequence.is_string()) {
    TextBuilder builder(sandbox);
    builder.AppendRepeated(sequence.text(), count);
    return Value::FromText(builder.Build(), sequence.is_markup());
  }
  ArenaVector<Value> elements(sandbox);
  for (int64_t i = 0; i < count && !sequence.elements().empty(); ++i) {
    elements.AppendRange(sequence.elements());
  }
  return Value::FromElements(elements.span(), sequence.type());
}

Value ApplyArithmetic(Sandbox& sandbox, Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) return ApplyToNumbers(sandbox, op, left, right);
  if (op == kAdd && left.type() == right.type()) {
    if (left.is_string()) return AddStrings(sandbox, left, right);
    if (IsListOrTuple(left)) return AddSequences(sandbox, left, right);
  }
  if (op == kMultiply) {
    const auto& [sequence, count] =
        left.is_integral() ? std::tie(right, left) : std::tie(left, right);
    if (count.is_integral() && (sequence.is_string() || IsListOrTuple(sequence))) {
      return RepeatSequence(sandbox, sequence, ClampToIndex(count.integer()));
    }
  }
  if (op == kModulo && left.is_string()) {
    return Value::FromText(FormatPrintfStyle(sandbox, left.text(), right));
  }
  CheckIsDefined(left);
  CheckIsDefined(right);
  ThrowError("the operands of %s cannot be %s and %s", GetOperatorSymbol(op), GetTypeName(left),
             GetTypeName(right));
}

bool ContainsValue(Sandbox& sandbox, const Value& container, const Value& value) {
  if (container.type() == Type::kDict) return container.dict().FindValue(sandbox, value) != nullptr;
  if (container.is_string()) {
    if (!value.is_string()) ThrowTypeError("the left operand of 'in <string>'", "str", value);
    return FindSubstring(sandbox, container.text().view(), value.text().view()) !=
           absl::string_view::npos;
  }
  return std::ranges::any_of(IterateValue(sandbox, container), [&](const Value& element) {
    return AreEqual(sandbox, element, value);
  });
}

// Returns nothing if `object` has no method `name`.
std::optional<Value> FindMethod(Sandbox& sandbox, const Value& object, Text name) {
  if (IsMutatingMethod(object.type(), name.view())) return Value::MakeUndefined(name);
  const Builtin* const method = object.is_string()
                                    ? FindStringMethod(name.view())
                                    : FindCollectionMethod(object.type(), name.view());
  if (method == nullptr) return std::nullopt;
  return Value::FromBuiltin(method, sandbox.CreateObject(object));
}

const Value* FindMember(Sandbox& sandbox, const Value& object, const Value& key) {
  const bool has_members = object.type() == Type::kDict || object.type() == Type::kNamespace;
  const bool is_hashable = key.type() != Type::kList && key.type() != Type::kDict;
  return has_members && is_hashable ? object.dict().FindValue(sandbox, key) : nullptr;
}

// `start` and `stop` are character indices, and `start` is at most `stop`.
Value GetCharacterRange(Sandbox& sandbox, Text text, size_t start, size_t stop) {
  const size_t offset = GetCharacterOffset(sandbox, text.view(), start);
  const size_t size = GetCharacterOffset(sandbox, text.view().substr(offset), stop - start);
  return Value::FromText(text.GetSubstring(offset, offset + size));
}

Value GetElement(Sandbox& sandbox, const Value& sequence, int64_t index) {
  if (index < 0) index += GetLength(sandbox, sequence);
  if (index < 0) return {};
  if (!sequence.is_string()) {
    return index < sequence.elements().size() ? sequence.elements()[index] : Value();
  }
  const Value character = GetCharacterRange(sandbox, sequence.text(), index, index + 1);
  return character.text().empty() ? Value() : character;
}

int64_t GetSliceBound(const Value& bound) {
  if (!bound.is_integral()) ThrowTypeError("a slice index", "int or None", bound);
  return ClampToIndex(bound.integer());
}

}  // namespace

absl::string_view GetOperatorSymbol(Operator op) {
  static constexpr std::array kSymbols = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                          "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
  static_assert(kSymbols.size() == std::to_underlying(kNotIn) + 1);
  return kSymbols[std::to_underlying(op)];
}

Value ApplyOperator(Sandbox& sandbox, Operator op, const Value& left, const Value& right) {
  switch (op) {
    case kConcatenate:
      return Value::FromText(TextBuilder::Concatenate(sandbox, ConvertToText(sandbox, left),
                                                      ConvertToText(sandbox, right)));
    case kEqual:
    case kNotEqual:
      return Value::FromBool(AreEqual(sandbox, left, right) == (op == kEqual));
    case kLess:
      return Value::FromBool(std::is_lt(CompareValues(sandbox, left, right)));
    case kLessOrEqual:
      return Value::FromBool(std::is_lteq(CompareValues(sandbox, left, right)));
    case kGreater:
      return Value::FromBool(std::is_gt(CompareValues(sandbox, left, right)));
    case kGreaterOrEqual:
      return Value::FromBool(std::is_gteq(CompareValues(sandbox, left, right)));
    case kIn:
    case kNotIn:
      return Value::FromBool(ContainsValue(sandbox, right, left) == (op == kIn));
    default:
      return ApplyArithmetic(sandbox, op, left, right);
  }
}

Value NegateNumber(Sandbox& sandbox, const Value& value) {
  if (!value.is_number()) ThrowTypeError("the operand of unary -", "a number", value);
  return ApplyToNumbers(sandbox, kMultiply, value, Value::FromInt(-1));
}

Value GetAttribute(Sandbox& sandbox, const Value& object, Text name) {
  CheckIsDefined(object);
  if (const std::optional<Value> method = FindMethod(sandbox, object, name)) return *method;
  const Value* const member = FindMember(sandbox, object, Value::FromText(name));
  return member != nullptr ? *member : Value::MakeUndefined(name);
}

Value GetItem(Sandbox& sandbox, const Value& object, const Value& key) {
  CheckIsDefined(object);
  if (const Value* const member = FindMember(sandbox, object, key)) return *member;
  if (key.is_integral() && (object.is_string() || object.is_indexable())) {
    return GetElement(sandbox, object, ClampToIndex(key.integer()));
  }
  if (!key.is_string()) return {};
  return FindMethod(sandbox, object, key.text()).value_or(Value::MakeUndefined(key.text()));
}

Value GetSlice(Sandbox& sandbox, const Value& object, const Value& start, const Value& stop,
               const Value& step) {
  if (!object.is_string() && !object.is_indexable()) {
    ThrowTypeError("a sliced value", "a sequence", object);
  }
  const int64_t length = GetLength(sandbox, object);
  const int64_t stride = step.is_none() ? 1 : GetSliceBound(step);
  if (stride == 0) ThrowError("the step of a slice is zero");
  const int64_t min_index = stride > 0 ? 0 : -1;
  const int64_t max_index = min_index + length;
  const auto resolve_bound = [&](const Value& bound, int64_t default_index) {
    if (bound.is_none()) return default_index;
    const int64_t index = GetSliceBound(bound);
    return std::clamp(index < 0 ? index + length : index, min_index, max_index);
  };
  const int64_t first = resolve_bound(start, stride > 0 ? min_index : max_index);
  const int64_t end = resolve_bound(stop, stride > 0 ? max_index : min_index);
  if (stride == 1) {
    const int64_t count = std::max<int64_t>(0, end - first);
    return object.is_string()
               ? GetCharacterRange(sandbox, object.text(), first, first + count)
               : Value::FromElements(object.elements().subspan(first, count), object.type());
  }
  const ValueSpan source = IterateValue(sandbox, object);
  ArenaVector<Value> elements(sandbox);
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) elements.Append(source[i]);
  if (!object.is_string()) return Value::FromElements(elements.span(), object.type());
  TextBuilder builder(sandbox);
  for (const Value& character : elements.span()) builder.Append(character.text());
  return Value::FromText(builder.Build());
}

}  // namespace caravan::jinja
