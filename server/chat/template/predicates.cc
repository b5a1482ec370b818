// Jinja's tests: the predicates that follow `is`.

#include "server/chat/template/builtins.h"
#include "server/chat/template/operators.h"
#include "server/chat/template/unicode.h"

namespace caravan::jinja {
namespace {

template <Type... kTypes>
Value HasType(const Call& call) {
  return Value::FromBool(((call.self().type() == kTypes) || ...));
}

template <bool kExpected>
Value IsBoolConstant(const Call& call) {
  return Value::FromBool(call.self().IsSameObject(Value::FromBool(kExpected)));
}

template <Operator kOperator>
Value CompareWithArgument(const Call& call) {
  return ApplyOperator(call.sandbox(), kOperator, call.self(), call.GetArgument(0));
}

// The divisor is 2 unless the call has an argument.
template <int kRemainder>
Value HasRemainder(const Call& call) {
  const Value remainder = ApplyOperator(call.sandbox(), Operator::kModulo, call.self(),
                                        call.GetArgument(0, Value::FromInt(2)));
  return Value::FromBool(AreEqual(call.sandbox(), remainder, Value::FromInt(kRemainder)));
}

template <bool (*kHasCase)(absl::string_view), bool (*kHasOtherCase)(absl::string_view)>
Value HasUniformCase(const Call& call) {
  bool has_cased_letter = false;
  for (const Text character : Characters(call.sandbox(), call.GetSelfText())) {
    if (kHasOtherCase(character.view())) return Value::FromBool(false);
    has_cased_letter |= kHasCase(character.view());
  }
  return Value::FromBool(has_cased_letter);
}

Value IsFilterName(const Call& call) {
  const absl::string_view name = call.GetSelfText().view();
  return Value::FromBool(FindFilter(name) != nullptr || IsUnsupportedFilter(name));
}

constexpr Builtin kTests[] = {
    {"defined", [](const Call& call) { return Value::FromBool(!call.self().is_undefined()); }},
    {"undefined", HasType<Type::kUndefined>},
    {"none", HasType<Type::kNone>},
    {"boolean", HasType<Type::kBool>},
    {"integer", HasType<Type::kInt>},
    {"float", HasType<Type::kFloat>},
    {"number", HasType<Type::kBool, Type::kInt, Type::kFloat>},
    {"string", HasType<Type::kString>},
    {"mapping", HasType<Type::kDict>},
    {"sequence", HasType<Type::kUndefined, Type::kString, Type::kList, Type::kTuple, Type::kRange,
                         Type::kDict>},
    {"callable", HasType<Type::kUndefined, Type::kLoop, Type::kMacro, Type::kBuiltin>},
    {"iterable", [](const Call& call) { return Value::FromBool(IsIterable(call.self())); }},
    {"escaped", [](const Call& call) { return Value::FromBool(call.self().is_markup()); }},
    {"true", IsBoolConstant<true>},
    {"false", IsBoolConstant<false>},
    {"even", HasRemainder<0>},
    {"odd", HasRemainder<1>},
    {"divisibleby", HasRemainder<0>, {"num"}, 1},
    {"lower", HasUniformCase<IsLowercase, IsUppercase>},
    {"upper", HasUniformCase<IsUppercase, IsLowercase>},
    {"filter", IsFilterName},
    {"test",
     [](const Call& call) {
       return Value::FromBool(FindTest(call.GetSelfText().view()) != nullptr);
     }},
    {"sameas",
     [](const Call& call) {
       return Value::FromBool(call.self().IsSameObject(call.GetArgument(0)));
     },
     {"other"},
     1},
    {"in", CompareWithArgument<Operator::kIn>, {"seq"}, 1},
    {"==", CompareWithArgument<Operator::kEqual>, {"other"}, 1},
    {"eq", CompareWithArgument<Operator::kEqual>, {"other"}, 1},
    {"equalto", CompareWithArgument<Operator::kEqual>, {"other"}, 1},
    {"!=", CompareWithArgument<Operator::kNotEqual>, {"other"}, 1},
    {"ne", CompareWithArgument<Operator::kNotEqual>, {"other"}, 1},
    {"<", CompareWithArgument<Operator::kLess>, {"other"}, 1},
    {"lt", CompareWithArgument<Operator::kLess>, {"other"}, 1},
    {"lessthan", CompareWithArgument<Operator::kLess>, {"other"}, 1},
    {"<=", CompareWithArgument<Operator::kLessOrEqual>, {"other"}, 1},
    {"le", CompareWithArgument<Operator::kLessOrEqual>, {"other"}, 1},
    {">", CompareWithArgument<Operator::kGreater>, {"other"}, 1},
    {"gt", CompareWithArgument<Operator::kGreater>, {"other"}, 1},
    {"greaterthan", CompareWithArgument<Operator::kGreater>, {"other"}, 1},
    {">=", CompareWithArgument<Operator::kGreaterOrEqual>, {"other"}, 1},
    {"ge", CompareWithArgument<Operator::kGreaterOrEqual>, {"other"}, 1},
};

}  // namespace

const Builtin* FindTest(absl::string_view name) { return FindBuiltin(kTests, name); }

}  // namespace caravan::jinja
