#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "absl/strings/string_view.h"
#include "server/chat/template/builtins.h"
#include "server/chat/template/operators.h"
#include "server/chat/template/value.h"

// The nodes are in the compilation's arena. Macros, and the filter, call, with and generation tags,
// are represented by expressions that contain statements.

namespace caravan::jinja {

struct Macro;
struct Statement;

// The index of a variable name in a Program.
using Symbol = int;
using Body = std::span<const Statement* const>;

struct Expression {
  enum class Kind : uint8_t {
    kConstant,  // `value`
    kVariable,  // `symbol`
    kList,      // The operands are the elements.
    kTuple,
    kDict,       // The operands alternate between keys and values.
    kAttribute,  // The attribute named `value` of operand 0.
    kSubscript,  // object, key
    kSlice,      // object, start, stop, step
    kCall,       // The function, then the arguments.
    kBuiltin,    // A filter or test: its value, then the arguments.
    kNot,
    kNegate,
    kAnd,
    kOr,
    kBinary,       // `op`
    kConditional,  // condition, result if true, result if false
    kCapture,      // The output of `body`, which has its own scope.
    kMacro,        // `macro`
    kError,        // Fails with the message `value`.
  };

  Kind kind;
  std::span<const Expression* const> operands;
  Value value;
  Symbol symbol = 0;
  Operator op = Operator::kAdd;
  const Builtin* builtin = nullptr;
  ValueSpan keyword_names;                          // Of the last operands of a kCall or kBuiltin.
  const Expression* unpacked_positional = nullptr;  // The `*argument` of a call, if any.
  const Expression* unpacked_keywords = nullptr;    // The `**argument` of a call, if any.
  Body body;
  const Macro* macro = nullptr;
};

struct Parameter {
  Value name;
  Symbol symbol;
  const Expression* default_value;  // Null if there is none.
};

struct Macro {
  absl::string_view name;
  std::span<const Parameter> parameters;
  Body body;
  // As in Jinja2, a macro accepts extra arguments only if it reads `varargs` or `kwargs`.
  bool reads_varargs = false;
  bool reads_kwargs = false;
};

struct Branch {
  int line;
  const Expression* condition;
  Body body;
};

struct Statement {
  enum class Kind : uint8_t { kOutput, kAssign, kIf, kFor, kBreak, kContinue };

  Kind kind;
  int line;
  const Expression* value = nullptr;        // What is output, assigned or iterated.
  const Expression* target = nullptr;       // A kVariable, a kTuple or a namespace's kAttribute.
  const Expression* loop_filter = nullptr;  // Null if there is none.
  std::span<const Branch> branches;
  Body body;
  Body else_body;
};

// The symbols of the variables that the interpreter defines.
inline constexpr Symbol kLoopSymbol = 0;
inline constexpr Symbol kVarargsSymbol = 1;
inline constexpr Symbol kKwargsSymbol = 2;

struct Variable {
  Symbol symbol;
  int read_count = 0;  // The number of expressions that read the variable.
};

struct Program {
  Body body;
  std::map<absl::string_view, Variable> variables = {
      {"loop", {kLoopSymbol}}, {"varargs", {kVarargsSymbol}}, {"kwargs", {kKwargsSymbol}}};
};

}  // namespace caravan::jinja
