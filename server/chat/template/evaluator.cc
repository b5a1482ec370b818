// The expressions of Interpreter.

#include <algorithm>
#include <array>
#include <utility>

#include "server/chat/template/interpreter.h"

namespace caravan::jinja {
namespace {

// Scratch storage for the arguments of one call. Only a long list uses the arena, whose memory is
// never reclaimed.
template <typename T, size_t kInlineCapacity>
class ArgumentBuffer {
 public:
  ArgumentBuffer(Sandbox& sandbox, size_t size)
      : elements_(size <= kInlineCapacity ? storage_.data() : sandbox.AllocateArray<T>(size),
                  size) {
    std::ranges::uninitialized_default_construct(elements_);
  }

  std::span<T> elements() const { return elements_; }

 private:
  std::array<T, kInlineCapacity> storage_;
  std::span<T> elements_;
};

[[noreturn]] void ThrowNotCallable(const Value& function) {
  if (function.is_undefined()) {
    const absl::string_view name = function.text().view();
    if (IsMutatingMethod(Type::kList, name) || IsMutatingMethod(Type::kDict, name)) {
      ThrowError("the sandbox forbids '%s', which modifies its object", name);
    }
  }
  ThrowTypeError("a called value", "a function or a macro", function);
}

}  // namespace

Value Interpreter::EvaluateExpression(const Expression& expression, Scope* scope) {
  using enum Expression::Kind;
  const Sandbox::DepthGuard guard(sandbox_);
  const auto evaluate_operand = [&](int index) {
    return EvaluateExpression(*expression.operands[index], scope);
  };
  switch (expression.kind) {
    case kConstant:
      return expression.value;
    case kVariable:
      return GetVariable(expression.symbol, scope);
    case kList:
    case kTuple:
      return Value::FromElements(EvaluateElements(expression.operands, scope),
                                 expression.kind == kList ? Type::kList : Type::kTuple);
    case kDict:
      return EvaluateDict(expression, scope);
    case kAttribute:
    case kSubscript:
    case kSlice:
      return EvaluateAccess(expression, scope);
    case kCall:
    case kBuiltin:
      return EvaluateCall(expression, scope);
    case kNot:
      return Value::FromBool(!IsTruthy(evaluate_operand(0)));
    case kNegate:
      return NegateNumber(sandbox_, evaluate_operand(0));
    case kAnd:
    case kOr: {
      const Value left = evaluate_operand(0);
      return IsTruthy(left) == (expression.kind == kOr) ? left : evaluate_operand(1);
    }
    case kBinary: {
      const Value left = evaluate_operand(0);
      return ApplyOperator(sandbox_, expression.op, left, evaluate_operand(1));
    }
    case kConditional:
      return evaluate_operand(IsTruthy(evaluate_operand(0)) ? 1 : 2);
    case kCapture:
      return Value::FromText(RenderBody(expression.body, CreateScope(scope)));
    case kMacro:
      return Value::FromClosure(sandbox_.CreateObject(Closure{expression.macro, scope}));
    case kError:
      ThrowError("%s", expression.value.text().view());
  }
  std::unreachable();
}

ValueSpan Interpreter::EvaluateElements(std::span<const Expression* const> operands, Scope* scope) {
  ArenaVector<Value> elements(sandbox_, operands.size());
  for (const Expression* const operand : operands) {
    elements.Append(EvaluateExpression(*operand, scope));
  }
  return elements.span();
}

Value Interpreter::EvaluateDict(const Expression& expression, Scope* scope) {
  Dict* const dict = Dict::Create(sandbox_, expression.operands.size() / 2);
  for (size_t i = 0; i < expression.operands.size(); i += 2) {
    const Value key = EvaluateExpression(*expression.operands[i], scope);
    dict->SetValue(sandbox_, key, EvaluateExpression(*expression.operands[i + 1], scope));
  }
  return Value::FromDict(dict);
}

Value Interpreter::EvaluateAccess(const Expression& expression, Scope* scope) {
  std::array<Value, 4> operands;
  for (size_t i = 0; i < expression.operands.size(); ++i) {
    operands[i] = EvaluateExpression(*expression.operands[i], scope);
  }
  const Value& object = operands[0];
  if (expression.kind == Expression::Kind::kSlice) {
    return GetSlice(sandbox_, object, operands[1], operands[2], operands[3]);
  }
  const bool is_attribute = expression.kind == Expression::Kind::kAttribute;
  const Value& key = is_attribute ? expression.value : operands[1];
  if (object.type() == Type::kLoop && key.is_string()) return GetLoopAttribute(object, key.text());
  return is_attribute ? GetAttribute(sandbox_, object, key.text()) : GetItem(sandbox_, object, key);
}

Value Interpreter::EvaluateCall(const Expression& expression, Scope* scope) {
  const Value first_operand = EvaluateExpression(*expression.operands.front(), scope);
  auto operand = expression.operands.begin() + 1;
  const size_t num_keywords = expression.keyword_names.size();
  ArgumentBuffer<Value, 3> positional(sandbox_, expression.operands.size() - 1 - num_keywords);
  ArgumentBuffer<DictEntry, 1> keywords(sandbox_, num_keywords);
  for (Value& value : positional.elements()) value = EvaluateExpression(**operand++, scope);
  for (size_t i = 0; i < num_keywords; ++i) {
    keywords.elements()[i] = {expression.keyword_names[i], EvaluateExpression(**operand++, scope)};
  }
  Arguments arguments = {positional.elements(), keywords.elements()};
  AppendUnpackedArguments(expression, scope, arguments);
  if (expression.builtin)
    return CallBuiltin(sandbox_, *expression.builtin, first_operand, arguments);
  if (first_operand.type() == Type::kMacro) return CallMacro(first_operand.closure(), arguments);
  if (first_operand.type() != Type::kBuiltin) ThrowNotCallable(first_operand);
  return CallBuiltin(sandbox_, first_operand.builtin(),
                     first_operand.self() ? *first_operand.self() : Value(), arguments);
}

void Interpreter::AppendUnpackedArguments(const Expression& call, Scope* scope,
                                          Arguments& arguments) {
  if (call.unpacked_positional != nullptr) {
    ArenaVector<Value> positional(sandbox_);
    positional.AppendRange(arguments.positional);
    positional.AppendRange(
        IterateValue(sandbox_, EvaluateExpression(*call.unpacked_positional, scope)));
    arguments.positional = positional.span();
  }
  if (call.unpacked_keywords == nullptr) return;
  const Value mapping = EvaluateExpression(*call.unpacked_keywords, scope);
  if (mapping.type() != Type::kDict) ThrowTypeError("the argument after **", "dict", mapping);
  ArenaVector<DictEntry> keywords(sandbox_);
  keywords.AppendRange(arguments.keywords);
  for (const DictEntry& entry : mapping.dict().entries()) {
    if (!entry.key.is_string()) ThrowTypeError("a keyword", "str", entry.key);
    keywords.Append(entry);
  }
  arguments.keywords = keywords.span();
}

Value Interpreter::CallMacro(const Closure& closure, const Arguments& arguments) {
  const Macro& macro = *closure.macro;
  const size_t num_positional = std::min(arguments.positional.size(), macro.parameters.size());
  if (num_positional < arguments.positional.size() && !macro.reads_varargs) {
    ThrowError("the macro '%s' takes at most %d arguments, not %d", macro.name, num_positional,
               arguments.positional.size());
  }
  sandbox_.ChargeSteps(macro.parameters.size() * (1 + arguments.keywords.size()));
  Scope* const scope = CreateScope(closure.scope);
  for (size_t i = 0; i < num_positional; ++i) {
    scope->bindings.Append({macro.parameters[i].symbol, arguments.positional[i]});
  }
  const std::span<const Parameter> named_parameters = macro.parameters.subspan(num_positional);
  Dict* const extra_keywords = macro.reads_kwargs ? Dict::Create(sandbox_) : nullptr;
  for (const DictEntry& keyword : arguments.keywords) {
    const auto parameter = std::ranges::find_if(named_parameters, [&](const Parameter& candidate) {
      return AreEqual(sandbox_, candidate.name, keyword.key);
    });
    if (parameter != named_parameters.end()) {
      scope->bindings.Append({parameter->symbol, keyword.value});
    } else if (extra_keywords != nullptr) {
      extra_keywords->SetValue(sandbox_, keyword.key, keyword.value);
    } else {
      ThrowError("the macro '%s' has no parameter '%s'", macro.name, keyword.key.text().view());
    }
  }
  for (const auto& [name, symbol, default_value] : named_parameters) {
    if (FindBinding(symbol, *scope) != nullptr) continue;
    scope->bindings.Append({symbol, default_value ? EvaluateExpression(*default_value, scope)
                                                  : Value::MakeUndefined(name.text())});
  }
  if (macro.reads_kwargs) scope->bindings.Append({kKwargsSymbol, Value::FromDict(extra_keywords)});
  if (macro.reads_varargs) {
    ArenaVector<Value> varargs(sandbox_);
    varargs.AppendRange(arguments.positional.subspan(num_positional));
    scope->bindings.Append({kVarargsSymbol, Value::FromElements(varargs.span(), Type::kTuple)});
  }
  return Value::FromText(RenderBody(macro.body, scope));
}

}  // namespace caravan::jinja
