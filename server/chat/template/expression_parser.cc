#include "server/chat/template/expression_parser.h"

#include <array>
#include <utility>

namespace caravan::jinja {
namespace {

using Node = ExpressionParser::Node;
using ExpressionKind = Expression::Kind;

// The first and the last operator of each precedence level, from the lowest to the highest.
constexpr std::array<std::pair<Operator, Operator>, 4> kArithmeticLevels = {{
    {Operator::kAdd, Operator::kSubtract},
    {Operator::kConcatenate, Operator::kConcatenate},
    {Operator::kMultiply, Operator::kModulo},
    {Operator::kPower, Operator::kPower},
}};

void CheckFilterIsSupported(absl::string_view name) {
  if (IsUnsupportedFilter(name)) ThrowError("the filter '%s' is not supported", name);
}

}  // namespace

Node ExpressionParser::CreateNode(Expression expression, std::initializer_list<Node> operands) {
  if (operands.size() > 0) {
    ArenaVector<Node> copy(sandbox_, operands.size());
    copy.AppendRange(operands);
    expression.operands = copy.span();
  }
  return sandbox_.CreateObject(expression);
}

Node ExpressionParser::CreateConstant(const Value& value) {
  return CreateNode({.kind = ExpressionKind::kConstant, .value = value});
}

Value ExpressionParser::CreateString(absl::string_view text) {
  return Value::FromText(Text::FromView(sandbox_, text));
}

Variable& ExpressionParser::DeclareVariable(absl::string_view name) {
  const Symbol next_symbol = program_.variables.size();
  return program_.variables.try_emplace(name, Variable{next_symbol}).first->second;
}

void ExpressionParser::ThrowIfNameIsUnknown() {
  if (unknown_name_errors_.empty()) return;
  sandbox_.set_line(unknown_name_errors_.front().line);
  ThrowError("%s", unknown_name_errors_.front().message.view());
}

Node ExpressionParser::ParseTuple(bool allows_conditional) {
  ArenaVector<Node> elements(sandbox_);
  do {
    const TokenKind kind = tokens_.PeekToken().kind;
    const bool is_at_end =
        kind == TokenKind::kOutputEnd || kind == TokenKind::kBlockEnd || tokens_.IsAt(")");
    if (is_at_end && elements.size() > 0) break;
    const Node element = allows_conditional ? ParseExpression() : ParseOr();
    if (elements.size() == 0 && !tokens_.IsAt(",")) return element;
    elements.Append(element);
  } while (tokens_.ConsumeIf(","));
  return CreateNode({.kind = ExpressionKind::kTuple, .operands = elements.span()});
}

Node ExpressionParser::ParseTarget() {
  const Sandbox::DepthGuard guard(sandbox_);
  ArenaVector<Node> targets(sandbox_);
  do {
    if (targets.size() > 0 && (tokens_.IsAt(")") || tokens_.IsAt("=") || tokens_.IsAt("in"))) break;
    Node target = nullptr;
    if (tokens_.ConsumeIf("(")) {
      target = ParseTarget();
      tokens_.ExpectToken(")");
    } else {
      const absl::string_view name = tokens_.ExpectToken(TokenKind::kName, "a variable").spelling;
      target = CreateNode({.kind = ExpressionKind::kVariable,
                           .value = CreateString(name),
                           .symbol = DeclareVariable(name).symbol});
      if (tokens_.ConsumeIf(".")) {
        const Value member = CreateString(tokens_.ExpectToken(TokenKind::kName, "a name").spelling);
        target = CreateNode({.kind = ExpressionKind::kAttribute, .value = member}, {target});
      }
    }
    if (targets.size() == 0 && !tokens_.IsAt(",")) return target;
    targets.Append(target);
  } while (tokens_.ConsumeIf(","));
  return CreateNode({.kind = ExpressionKind::kTuple, .operands = targets.span()});
}

Node ExpressionParser::ParseExpression() {
  const Sandbox::DepthGuard guard(sandbox_);
  const size_t error_count = GetErrorCount();
  Node node = ParseOr();
  while (tokens_.ConsumeIf("if")) {
    const Node condition = ParseOr();
    const Node alternative = tokens_.ConsumeIf("else") ? ParseExpression() : CreateConstant({});
    node = CreateNode({.kind = ExpressionKind::kConditional}, {condition, node, alternative});
    DeferErrors(error_count);
  }
  return node;
}

Node ExpressionParser::ParseOr() {
  Node node = ParseAnd();
  while (tokens_.ConsumeIf("or"))
    node = CreateNode({.kind = ExpressionKind::kOr}, {node, ParseAnd()});
  return node;
}

Node ExpressionParser::ParseAnd() {
  Node node = ParseNot();
  while (tokens_.ConsumeIf("and")) {
    node = CreateNode({.kind = ExpressionKind::kAnd}, {node, ParseNot()});
  }
  return node;
}

Node ExpressionParser::ParseNot() {
  if (!tokens_.ConsumeIf("not")) return ParseComparison();
  const Sandbox::DepthGuard guard(sandbox_);
  return CreateNode({.kind = ExpressionKind::kNot}, {ParseNot()});
}

std::optional<Operator> ExpressionParser::ConsumeOperator(Operator first, Operator last) {
  for (int index = std::to_underlying(first); index <= std::to_underlying(last); ++index) {
    const auto op = static_cast<Operator>(index);
    if (op == Operator::kNotIn && tokens_.IsAt("not") && tokens_.IsAt("in", 1)) {
      tokens_.ConsumeToken();
      tokens_.ConsumeToken();
      return op;
    }
    if (tokens_.ConsumeIf(GetOperatorSymbol(op))) return op;
  }
  return std::nullopt;
}

// `a < b < c` becomes `a < b and b < c`.
Node ExpressionParser::ParseComparison() {
  Node left = ParseArithmetic(0);
  Node chain = nullptr;
  while (const std::optional<Operator> op = ConsumeOperator(Operator::kEqual, Operator::kNotIn)) {
    const Node right = ParseArithmetic(0);
    const Node comparison = CreateNode({.kind = ExpressionKind::kBinary, .op = *op}, {left, right});
    chain = chain ? CreateNode({.kind = ExpressionKind::kAnd}, {chain, comparison}) : comparison;
    left = right;
  }
  return chain ? chain : left;
}

Node ExpressionParser::ParseArithmetic(size_t precedence) {
  if (precedence == kArithmeticLevels.size()) return ParseUnary();
  const auto [first, last] = kArithmeticLevels[precedence];
  Node node = ParseArithmetic(precedence + 1);
  while (const std::optional<Operator> op = ConsumeOperator(first, last)) {
    node = CreateNode({.kind = ExpressionKind::kBinary, .op = *op},
                      {node, ParseArithmetic(precedence + 1)});
  }
  return node;
}

Node ExpressionParser::ParseUnary(bool allows_filters) {
  const Sandbox::DepthGuard guard(sandbox_);
  Node node = nullptr;
  if (tokens_.IsAt("-") || tokens_.IsAt("+")) {
    const bool is_plus = tokens_.ConsumeToken().spelling == "+";
    node = CreateNode({.kind = ExpressionKind::kNegate}, {ParseUnary(/*allows_filters=*/false)});
    if (is_plus) node = CreateNode({.kind = ExpressionKind::kNegate}, {node});
  } else {
    node = ParsePostfix(ParsePrimary());
  }
  while (allows_filters) {
    if (tokens_.ConsumeIf("|")) {
      node = ParseFilter(node);
    } else if (tokens_.ConsumeIf("is")) {
      node = ParseTest(node);
    } else if (tokens_.IsAt("(")) {
      node = ParseCall(node);
    } else {
      break;
    }
  }
  return node;
}

Node ExpressionParser::ParsePrimary() {
  if (tokens_.PeekToken().kind == TokenKind::kName) return ParseName();
  if (tokens_.ConsumeIf("{")) return ParseDict();
  if (tokens_.ConsumeIf("(")) {
    const Node node =
        tokens_.IsAt(")") ? CreateNode({.kind = ExpressionKind::kTuple}) : ParseTuple();
    tokens_.ExpectToken(")");
    return node;
  }
  if (tokens_.ConsumeIf("[")) {
    ArenaVector<Node> elements(sandbox_);
    tokens_.ParseItems("]", [&] { elements.Append(ParseExpression()); });
    return CreateNode({.kind = ExpressionKind::kList, .operands = elements.span()});
  }
  const Value& literal = tokens_.ExpectToken(TokenKind::kLiteral, "an expression").value;
  if (!literal.is_string()) return CreateConstant(literal);
  // Adjacent strings are one constant. A TextBuilder's result must not be shared between threads,
  // since a concatenation may write to its unused capacity.
  std::string text(literal.text().view());
  while (tokens_.PeekToken().kind == TokenKind::kLiteral && tokens_.PeekToken().value.is_string()) {
    text.append_range(tokens_.ConsumeToken().value.text().view());
  }
  return CreateConstant(Value::FromText(Text::FromCopy(sandbox_, text)));
}

Node ExpressionParser::ParseName() {
  const absl::string_view name = tokens_.ConsumeToken().spelling;
  if (name == "true" || name == "True") return CreateConstant(Value::FromBool(true));
  if (name == "false" || name == "False") return CreateConstant(Value::FromBool(false));
  if (name == "none" || name == "None") return CreateConstant(Value::MakeNone());
  if (tokens_.IsAt("(") && IsUnsupportedGlobalFunction(name) &&
      !program_.variables.contains(name)) {
    ThrowError("the function '%s' is not supported", name);
  }
  Variable& variable = DeclareVariable(name);
  ++variable.read_count;
  return CreateNode({.kind = ExpressionKind::kVariable, .symbol = variable.symbol});
}

Node ExpressionParser::ParseDict() {
  ArenaVector<Node> operands(sandbox_);
  tokens_.ParseItems("}", [&] {
    operands.Append(ParseExpression());
    tokens_.ExpectToken(":");
    operands.Append(ParseExpression());
  });
  return CreateNode({.kind = ExpressionKind::kDict, .operands = operands.span()});
}

Node ExpressionParser::ParsePostfix(Node node) {
  while (true) {
    if (tokens_.ConsumeIf(".")) {
      node = ParseAttribute(node);
    } else if (tokens_.ConsumeIf("[")) {
      node = ParseSubscript(node);
      tokens_.ExpectToken("]");
    } else if (tokens_.IsAt("(")) {
      node = ParseCall(node);
    } else {
      return node;
    }
  }
}

Node ExpressionParser::ParseAttribute(Node object) {
  if (tokens_.PeekToken().kind == TokenKind::kLiteral && tokens_.PeekToken().value.is_integral()) {
    return CreateNode({.kind = ExpressionKind::kSubscript},
                      {object, CreateConstant(tokens_.ConsumeToken().value)});
  }
  const absl::string_view name = tokens_.ExpectToken(TokenKind::kName, "an attribute").spelling;
  if (tokens_.IsAt("(") && IsUnsupportedMethod(name)) {
    ThrowError("the method '%s' is not supported", name);
  }
  return CreateNode({.kind = ExpressionKind::kAttribute, .value = CreateString(name)}, {object});
}

Node ExpressionParser::ParseSubscript(Node object) {
  const auto parse_bound = [&] {
    const bool is_omitted = tokens_.IsAt(":") || tokens_.IsAt("]");
    return is_omitted ? CreateConstant(Value::MakeNone()) : ParseExpression();
  };
  const Node start = tokens_.IsAt(":") ? parse_bound() : ParseExpression();
  if (!tokens_.ConsumeIf(":"))
    return CreateNode({.kind = ExpressionKind::kSubscript}, {object, start});
  const Node stop = parse_bound();
  tokens_.ConsumeIf(":");
  return CreateNode({.kind = ExpressionKind::kSlice}, {object, start, stop, parse_bound()});
}

void ExpressionParser::ParseArguments(Node first_operand, Expression& call) {
  ArenaVector<Node> operands(sandbox_);
  ArenaVector<Value> keyword_names(sandbox_);
  operands.Append(first_operand);
  const auto parse_argument = [&] {
    if (tokens_.IsAt("*") || tokens_.IsAt("**")) {
      const absl::string_view symbol = tokens_.ConsumeToken().spelling;
      Node& unpacked = symbol == "*" ? call.unpacked_positional : call.unpacked_keywords;
      if (unpacked != nullptr) ThrowError("a call has more than one %s argument", symbol);
      unpacked = ParseExpression();
      return;
    }
    const bool has_unpacked_argument = call.unpacked_positional || call.unpacked_keywords;
    if (keyword_names.size() > 0 || has_unpacked_argument || tokens_.IsAt("=", 1)) {
      keyword_names.Append(
          CreateString(tokens_.ExpectToken(TokenKind::kName, "a keyword").spelling));
      tokens_.ExpectToken("=");
    }
    operands.Append(ParseExpression());
  };
  if (tokens_.ConsumeIf("(")) tokens_.ParseItems(")", parse_argument);
  call.operands = operands.span();
  call.keyword_names = keyword_names.span();
}

Node ExpressionParser::ParseCall(Node function) {
  Expression call = {.kind = ExpressionKind::kCall};
  ParseArguments(function, call);
  return CreateNode(call);
}

Node ExpressionParser::CreateBuiltinCall(const Expression& call, absl::string_view kind,
                                         absl::string_view name) {
  if (call.builtin != nullptr) return CreateNode(call);
  const Text message =
      Text::FromCopy(sandbox_, absl::StrFormat("there is no %s named '%s'", kind, name));
  unknown_name_errors_.push_back({sandbox_.line(), message});
  return CreateNode({.kind = ExpressionKind::kError, .value = Value::FromText(message)});
}

Node ExpressionParser::ParseFilter(Node input) {
  const absl::string_view name = tokens_.ExpectToken(TokenKind::kName, "a filter").spelling;
  CheckFilterIsSupported(name);
  Expression call = {.kind = ExpressionKind::kBuiltin, .builtin = FindFilter(name)};
  ParseArguments(input, call);
  if (name == "map" && call.operands.size() > 1 + call.keyword_names.size()) {
    const Expression& filter_name = *call.operands[1];
    if (filter_name.kind == ExpressionKind::kConstant && filter_name.value.is_string()) {
      CheckFilterIsSupported(filter_name.value.text().view());
    }
  }
  return CreateBuiltinCall(call, "filter", name);
}

Node ExpressionParser::ParseFilterChain(Node input) {
  do {
    input = ParseFilter(input);
  } while (tokens_.ConsumeIf("|"));
  return input;
}

Node ExpressionParser::ParseTest(Node input) {
  const bool is_negated = tokens_.ConsumeIf("not");
  const absl::string_view name = tokens_.ExpectToken(TokenKind::kName, "a test").spelling;
  Expression call = {.kind = ExpressionKind::kBuiltin, .builtin = FindTest(name)};
  // A single argument needs no parentheses, as in `x is divisibleby 3`.
  const TokenKind kind = tokens_.PeekToken().kind;
  const bool is_keyword = tokens_.IsAt("else") || tokens_.IsAt("or") || tokens_.IsAt("and");
  if ((kind == TokenKind::kName && !is_keyword) || kind == TokenKind::kLiteral ||
      tokens_.IsAt("[") || tokens_.IsAt("{")) {
    call = *CreateNode(call, {input, ParsePostfix(ParsePrimary())});
  } else {
    ParseArguments(input, call);
  }
  const Node test = CreateBuiltinCall(call, "test", name);
  return is_negated ? CreateNode({.kind = ExpressionKind::kNot}, {test}) : test;
}

}  // namespace caravan::jinja
