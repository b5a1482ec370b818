#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/chat/template/syntax_tree.h"
#include "server/chat/template/token_stream.h"

namespace caravan::jinja {

// A recursive-descent parser with the grammar and precedence of Jinja2.
class ExpressionParser {
 public:
  using Node = const Expression*;

  ExpressionParser(Sandbox& sandbox, TokenStream& tokens, Program& program)
      : sandbox_(sandbox), tokens_(tokens), program_(program) {}

  // Parses an expression, or several that are separated by commas.
  Node ParseTuple(bool allows_conditional = true);
  Node ParseExpression();

  // Parses a filter's name and arguments, and then any further `| filter`.
  Node ParseFilterChain(Node input);

  // Parses the left side of an assignment.
  Node ParseTarget();

  Node CreateNode(Expression expression, std::initializer_list<Node> operands = {});
  Node CreateConstant(const Value& value);
  Value CreateString(absl::string_view text);
  Variable& DeclareVariable(absl::string_view name);

  // A filter or test that Jinja2 lacks is an error when it is evaluated, if it is conditional, and
  // is otherwise a syntax error. DeferErrors discards the errors recorded since GetErrorCount.
  size_t GetErrorCount() const { return unknown_name_errors_.size(); }
  void DeferErrors(size_t error_count) { unknown_name_errors_.resize(error_count); }
  void ThrowIfNameIsUnknown();

 private:
  struct UnknownNameError {
    int line;
    Text message;
  };

  Node ParseOr();
  Node ParseAnd();
  Node ParseNot();
  Node ParseComparison();
  Node ParseArithmetic(size_t precedence);
  Node ParseUnary(bool allows_filters = true);
  Node ParsePrimary();
  Node ParseName();
  Node ParseDict();
  Node ParsePostfix(Node node);
  Node ParseAttribute(Node object);
  Node ParseSubscript(Node object);
  Node ParseFilter(Node input);
  Node ParseTest(Node input);
  Node ParseCall(Node function);

  // Parses the arguments in parentheses, if there are any, as further operands of `call`.
  void ParseArguments(Node first_operand, Expression& call);

  std::optional<Operator> ConsumeOperator(Operator first, Operator last);
  Node CreateBuiltinCall(const Expression& call, absl::string_view kind, absl::string_view name);

  Sandbox& sandbox_;
  TokenStream& tokens_;
  Program& program_;
  std::vector<UnknownNameError> unknown_name_errors_;
};

}  // namespace caravan::jinja
