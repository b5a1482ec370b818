#pragma once

#include <cstdint>
#include <span>

#include "server/chat/template/syntax_tree.h"

namespace caravan::jinja {

struct Binding {
  Symbol symbol;
  Value value;
};

// The variables of a loop iteration, a macro call or a captured block. The top level is null.
struct Scope {
  Scope* parent;
  ArenaVector<Binding> bindings;
};

struct Closure {
  const Macro* macro;
  Scope* scope;
};

// The `loop` variable. As in Jinja2, the loop's filter is evaluated lazily, so it observes the
// changes that earlier iterations made to a namespace.
struct Loop {
  const Statement* statement;
  Scope* filter_scope;  // Null if the loop has no filter.
  ValueSpan unfiltered_elements;
  ArenaVector<Value> filtered_elements;
  ValueSpan elements;  // The elements that are known to be part of the loop.
  size_t index = 0;
};

// Executes a Program once. interpreter.cc has the statements, and evaluator.cc the expressions.
class Interpreter {
 public:
  // `globals` is indexed by Symbol, and receives the assignments at the top level.
  Interpreter(Sandbox& sandbox, std::span<Value> globals) : sandbox_(sandbox), globals_(globals) {}

  Text RenderBody(Body body, Scope* scope);

 private:
  enum class ControlFlow : uint8_t { kNext, kBreak, kContinue };

  ControlFlow ExecuteBody(Body body, Scope* scope, TextBuilder& output);
  ControlFlow ExecuteIf(const Statement& statement, Scope* scope, TextBuilder& output);
  ControlFlow ExecuteFor(const Statement& statement, Scope* scope, TextBuilder& output);

  Scope* CreateScope(Scope* parent);
  Value* FindBinding(Symbol symbol, const Scope& scope);
  const Value& GetVariable(Symbol symbol, const Scope* scope);
  void AssignTarget(const Expression& target, const Value& value, Scope* scope);

  // Evaluates the loop's filter until there is an element at `index`. Returns false if there is
  // none.
  bool FetchLoopElement(Loop& loop, size_t index);
  Value GetLoopAttribute(const Value& loop_value, Text name);

  Value EvaluateExpression(const Expression& expression, Scope* scope);
  ValueSpan EvaluateElements(std::span<const Expression* const> operands, Scope* scope);
  Value EvaluateDict(const Expression& expression, Scope* scope);
  Value EvaluateAccess(const Expression& expression, Scope* scope);
  Value EvaluateCall(const Expression& expression, Scope* scope);
  void AppendUnpackedArguments(const Expression& call, Scope* scope, Arguments& arguments);
  Value CallMacro(const Closure& closure, const Arguments& arguments);

  Sandbox& sandbox_;
  const std::span<Value> globals_;
};

}  // namespace caravan::jinja
