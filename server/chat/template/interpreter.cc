#include "server/chat/template/interpreter.h"

#include <limits>

#include "server/chat/template/serialization.h"

namespace caravan::jinja {
namespace {

Value CycleArguments(const Call& call) {
  const ValueSpan values = call.arguments().positional;
  if (values.empty()) ThrowError("loop.cycle has no arguments");
  return values[call.self().loop().index % values.size()];
}

}  // namespace

Text Interpreter::RenderBody(Body body, Scope* scope) {
  const int line = sandbox_.line();
  TextBuilder output(sandbox_);
  ExecuteBody(body, scope, output);
  sandbox_.set_line(line);
  return output.Build();
}

Interpreter::ControlFlow Interpreter::ExecuteBody(Body body, Scope* scope, TextBuilder& output) {
  const Sandbox::DepthGuard guard(sandbox_);
  for (const Statement* const statement : body) {
    sandbox_.set_line(statement->line);
    ControlFlow control_flow = ControlFlow::kNext;
    switch (statement->kind) {
      case Statement::Kind::kOutput:
        output.Append(ConvertToText(sandbox_, EvaluateExpression(*statement->value, scope)));
        break;
      case Statement::Kind::kAssign:
        AssignTarget(*statement->target, EvaluateExpression(*statement->value, scope), scope);
        break;
      case Statement::Kind::kIf:
        control_flow = ExecuteIf(*statement, scope, output);
        break;
      case Statement::Kind::kFor:
        control_flow = ExecuteFor(*statement, scope, output);
        break;
      case Statement::Kind::kBreak:
        return ControlFlow::kBreak;
      case Statement::Kind::kContinue:
        return ControlFlow::kContinue;
    }
    if (control_flow != ControlFlow::kNext) return control_flow;
  }
  return ControlFlow::kNext;
}

Interpreter::ControlFlow Interpreter::ExecuteIf(const Statement& statement, Scope* scope,
                                                TextBuilder& output) {
  for (const auto& [line, condition, body] : statement.branches) {
    sandbox_.set_line(line);
    if (IsTruthy(EvaluateExpression(*condition, scope))) return ExecuteBody(body, scope, output);
  }
  return ExecuteBody(statement.else_body, scope, output);
}

Interpreter::ControlFlow Interpreter::ExecuteFor(const Statement& statement, Scope* scope,
                                                 TextBuilder& output) {
  Loop& loop = *sandbox_.CreateObject(
      Loop{.statement = &statement,
           .filter_scope = statement.loop_filter ? CreateScope(scope) : nullptr,
           .filtered_elements = ArenaVector<Value>(sandbox_)});
  (statement.loop_filter ? loop.unfiltered_elements : loop.elements) =
      IterateValue(sandbox_, EvaluateExpression(*statement.value, scope));
  Scope* const body_scope = CreateScope(scope);
  // Jinja2 executes the else branch unless some iteration reached the end of the body.
  bool has_completed_iteration = false;
  for (size_t index = 0; FetchLoopElement(loop, index); ++index) {
    loop.index = index;
    sandbox_.set_line(statement.line);
    body_scope->bindings.Clear();
    body_scope->bindings.Append({kLoopSymbol, Value::FromLoop(&loop)});
    AssignTarget(*statement.target, loop.elements[index], body_scope);
    const ControlFlow control_flow = ExecuteBody(statement.body, body_scope, output);
    if (control_flow == ControlFlow::kBreak) break;
    has_completed_iteration |= control_flow == ControlFlow::kNext;
  }
  if (has_completed_iteration) return ControlFlow::kNext;
  body_scope->bindings.Clear();
  return ExecuteBody(statement.else_body, body_scope, output);
}

bool Interpreter::FetchLoopElement(Loop& loop, size_t index) {
  while (index >= loop.elements.size() && !loop.unfiltered_elements.empty()) {
    const Value& element = loop.unfiltered_elements.front();
    loop.unfiltered_elements = loop.unfiltered_elements.subspan(1);
    AssignTarget(*loop.statement->target, element, loop.filter_scope);
    if (IsTruthy(EvaluateExpression(*loop.statement->loop_filter, loop.filter_scope))) {
      loop.filtered_elements.Append(element);
      loop.elements = loop.filtered_elements.span();
    }
  }
  return index < loop.elements.size();
}

Value Interpreter::GetLoopAttribute(const Value& loop_value, Text name) {
  Loop& loop = loop_value.loop();
  const size_t index = loop.index;
  const auto get_length = [&] {
    FetchLoopElement(loop, std::numeric_limits<size_t>::max());
    return loop.elements.size();
  };
  const absl::string_view attribute = name.view();
  if (attribute == "index0") return Value::FromInt(index);
  if (attribute == "index") return Value::FromInt(index + 1);
  if (attribute == "first") return Value::FromBool(index == 0);
  if (attribute == "last") return Value::FromBool(!FetchLoopElement(loop, index + 1));
  if (attribute == "length") return Value::FromInt(get_length());
  if (attribute == "revindex") return Value::FromInt(get_length() - index);
  if (attribute == "revindex0") return Value::FromInt(get_length() - index - 1);
  if (attribute == "previtem" && index > 0) return loop.elements[index - 1];
  if (attribute == "nextitem" && FetchLoopElement(loop, index + 1)) return loop.elements[index + 1];
  if (attribute == "depth") return Value::FromInt(1);
  if (attribute == "depth0") return Value::FromInt(0);
  static constexpr Builtin kCycle = {"cycle", CycleArguments, {}, Builtin::kVariadic};
  if (attribute == "cycle") return Value::FromBuiltin(&kCycle, sandbox_.CreateObject(loop_value));
  return Value::MakeUndefined(name);
}

Scope* Interpreter::CreateScope(Scope* parent) {
  return sandbox_.CreateObject(Scope{parent, ArenaVector<Binding>(sandbox_)});
}

Value* Interpreter::FindBinding(Symbol symbol, const Scope& scope) {
  sandbox_.ChargeSteps(scope.bindings.size() / 16);
  for (Binding& binding : scope.bindings.span()) {
    if (binding.symbol == symbol) return &binding.value;
  }
  return nullptr;
}

const Value& Interpreter::GetVariable(Symbol symbol, const Scope* scope) {
  for (int depth = 0; scope != nullptr; scope = scope->parent) {
    if (const Value* const value = FindBinding(symbol, *scope)) return *value;
    if (++depth % 4 == 0) sandbox_.ChargeSteps(1);
  }
  return globals_[symbol];
}

void Interpreter::AssignTarget(const Expression& target, const Value& value, Scope* scope) {
  const Sandbox::DepthGuard guard(sandbox_);
  if (target.kind == Expression::Kind::kVariable) {
    Value* const variable = scope ? FindBinding(target.symbol, *scope) : &globals_[target.symbol];
    if (variable == nullptr) return scope->bindings.Append({target.symbol, value});
    *variable = value;
  } else if (target.kind == Expression::Kind::kAttribute) {
    const Expression& object = *target.operands.front();
    const Value namespace_value = GetVariable(object.symbol, scope);
    if (namespace_value.type() != Type::kNamespace) {
      ThrowTypeError(object.value.text().view(), "a namespace", namespace_value);
    }
    namespace_value.dict().SetValue(sandbox_, target.value, value);
  } else {
    const ValueSpan elements = IterateValue(sandbox_, value);
    if (elements.size() != target.operands.size()) {
      ThrowError("%d values cannot be unpacked into %d variables", elements.size(),
                 target.operands.size());
    }
    for (size_t i = 0; i < elements.size(); ++i)
      AssignTarget(*target.operands[i], elements[i], scope);
  }
}

}  // namespace caravan::jinja
