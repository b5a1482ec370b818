#include "server/chat/template/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/chat/template/expression_parser.h"

namespace caravan::jinja {
namespace {

class StatementParser {
 public:
  StatementParser(Sandbox& sandbox, absl::string_view source)
      : sandbox_(sandbox),
        tokens_(sandbox, TokenizeSource(sandbox, source)),
        expressions_(sandbox, tokens_, program_) {}

  Program ParseTemplate() && {
    program_.body = ParseBody({});
    expressions_.ThrowIfNameIsUnknown();
    return std::move(program_);
  }

 private:
  using Node = const Expression*;
  using enum Statement::Kind;

  // Stops before the name of one of `end_tags`, or at the end of the template if there are none.
  Body ParseBody(std::initializer_list<absl::string_view> end_tags) {
    const Sandbox::DepthGuard guard(sandbox_);
    ArenaVector<const Statement*> statements(sandbox_);
    while (true) {
      const Token& token = tokens_.ConsumeToken();
      if (token.kind == TokenKind::kEnd) {
        if (end_tags.size() == 0) break;
        tokens_.ThrowUnexpectedToken(absl::StrCat("'", *std::rbegin(end_tags), "'"));
      }
      Statement statement = {.kind = kOutput, .line = token.line};
      if (token.kind == TokenKind::kText) {
        statement.value = expressions_.CreateConstant(token.value);
      } else if (token.kind == TokenKind::kOutputBegin) {
        statement.value = expressions_.ParseTuple();
        tokens_.ExpectToken(TokenKind::kOutputEnd, "'}}'");
      } else if (std::ranges::contains(end_tags, tokens_.PeekToken().spelling)) {
        break;
      } else {
        ParseTag(statement);
        tokens_.ExpectToken(TokenKind::kBlockEnd, "'%}'");
      }
      statements.Append(sandbox_.CreateObject(statement));
    }
    return statements.span();
  }

  // Parses the end of the current tag, and the statements after it.
  Body ParseNestedBody(std::initializer_list<absl::string_view> end_tags, bool is_in_loop) {
    tokens_.ConsumeIf(":");
    tokens_.ExpectToken(TokenKind::kBlockEnd, "'%}'");
    const bool was_in_loop = std::exchange(is_in_loop_, is_in_loop);
    const Body body = ParseBody(end_tags);
    is_in_loop_ = was_in_loop;
    return body;
  }

  // Parses a body whose output is the value of an expression, and the name of `end_tag`.
  Body ParseCapturedBody(absl::string_view end_tag) {
    const Body body = ParseNestedBody({end_tag}, /*is_in_loop=*/false);
    tokens_.ConsumeToken();
    return body;
  }

  void ParseTag(Statement& statement) {
    const absl::string_view name = tokens_.ExpectToken(TokenKind::kName, "a tag name").spelling;
    if (name == "if") return ParseIf(statement);
    if (name == "for") return ParseFor(statement);
    if (name == "set") return ParseSet(statement);
    if (name == "macro") return ParseMacroDefinition(statement);
    if (name == "break" || name == "continue") {
      if (!is_in_loop_) ThrowError("'%s' is supported only directly in a for loop", name);
      statement.kind = name == "break" ? kBreak : kContinue;
    } else if (name == "generation") {
      statement.value = ParseCapture("endgeneration", /*has_filters=*/false);
    } else if (name == "filter") {
      statement.value = ParseCapture("endfilter", /*has_filters=*/true);
    } else if (name == "call") {
      statement.value = ParseCallBlock();
    } else if (name == "with") {
      statement.value = ParseWith();
    } else if (name == "elif" || name == "else" || name.substr(0, 3) == "end") {
      ThrowError("the tag '%s' has no matching opening tag", name);
    } else {
      ThrowError("the tag '%s' is not supported", name);
    }
  }

  void ParseIf(Statement& statement) {
    const size_t error_count = expressions_.GetErrorCount();
    ArenaVector<Branch> branches(sandbox_);
    do {
      branches.Append({.line = sandbox_.line(),
                       .condition = expressions_.ParseTuple(/*allows_conditional=*/false),
                       .body = ParseNestedBody({"elif", "else", "endif"}, is_in_loop_)});
    } while (tokens_.ConsumeIf("elif"));
    if (tokens_.ConsumeIf("else")) statement.else_body = ParseNestedBody({"endif"}, is_in_loop_);
    tokens_.ConsumeToken();
    statement.kind = kIf;
    statement.branches = branches.span();
    expressions_.DeferErrors(error_count);
  }

  void ParseFor(Statement& statement) {
    statement.kind = kFor;
    statement.target = expressions_.ParseTarget();
    tokens_.ExpectToken("in");
    statement.value = expressions_.ParseTuple(/*allows_conditional=*/false);
    if (tokens_.ConsumeIf("if")) statement.loop_filter = expressions_.ParseExpression();
    if (tokens_.ConsumeIf("recursive")) ThrowError("a 'recursive' loop is not supported");
    statement.body = ParseNestedBody({"else", "endfor"}, /*is_in_loop=*/true);
    if (tokens_.ConsumeIf("else")) statement.else_body = ParseNestedBody({"endfor"}, is_in_loop_);
    tokens_.ConsumeToken();
  }

  void ParseSet(Statement& statement) {
    statement.kind = kAssign;
    statement.target = expressions_.ParseTarget();
    statement.value = tokens_.ConsumeIf("=") ? expressions_.ParseTuple()
                                             : ParseCapture("endset", tokens_.ConsumeIf("|"));
  }

  Node ParseCapture(absl::string_view end_tag, bool has_filters) {
    Expression* const capture =
        sandbox_.CreateObject(Expression{.kind = Expression::Kind::kCapture});
    const Node node = has_filters ? expressions_.ParseFilterChain(capture) : capture;
    capture->body = ParseCapturedBody(end_tag);
    return node;
  }

  Parameter CreateParameter(absl::string_view name) {
    return {expressions_.CreateString(name), expressions_.DeclareVariable(name).symbol, nullptr};
  }

  Parameter ParseParameterName() {
    return CreateParameter(tokens_.ExpectToken(TokenKind::kName, "a parameter name").spelling);
  }

  // Parses the optional parameter list of a macro or a call block.
  ArenaVector<Parameter> ParseParameters() {
    ArenaVector<Parameter> parameters(sandbox_);
    if (!tokens_.ConsumeIf("(")) return parameters;
    tokens_.ParseItems(")", [&] {
      Parameter parameter = ParseParameterName();
      if (tokens_.ConsumeIf("=")) parameter.default_value = expressions_.ParseExpression();
      parameters.Append(parameter);
    });
    return parameters;
  }

  Node ParseMacroBody(absl::string_view name, ArenaVector<Parameter> parameters,
                      absl::string_view end_tag) {
    // Returns a function that reports whether a later expression has read `variable_name`.
    const auto track_reads = [&](absl::string_view variable_name) {
      const Variable& variable = expressions_.DeclareVariable(variable_name);
      const bool is_parameter =
          std::ranges::contains(parameters.span(), variable.symbol, &Parameter::symbol);
      return [&variable, is_parameter, read_count = variable.read_count] {
        return !is_parameter && variable.read_count > read_count;
      };
    };
    const auto reads_caller = track_reads("caller");
    const auto reads_varargs = track_reads("varargs");
    const auto reads_kwargs = track_reads("kwargs");
    const Body body = ParseCapturedBody(end_tag);
    if (reads_caller()) parameters.Append(CreateParameter("caller"));
    return CreateMacro({name, parameters.span(), body, reads_varargs(), reads_kwargs()});
  }

  Node CreateMacro(const Macro& macro) {
    return expressions_.CreateNode(
        {.kind = Expression::Kind::kMacro, .macro = sandbox_.CreateObject(macro)});
  }

  void ParseMacroDefinition(Statement& statement) {
    const absl::string_view name = tokens_.ExpectToken(TokenKind::kName, "a macro name").spelling;
    statement.kind = kAssign;
    statement.target = expressions_.CreateNode(
        {.kind = Expression::Kind::kVariable, .symbol = expressions_.DeclareVariable(name).symbol});
    statement.value = ParseMacroBody(name, ParseParameters(), "endmacro");
  }

  // `{% call f(x) %}` is `f(x, caller=BODY)`.
  Node ParseCallBlock() {
    const ArenaVector<Parameter> parameters = ParseParameters();
    Expression call = *expressions_.ParseExpression();
    if (call.kind != Expression::Kind::kCall) ThrowError("the tag 'call' requires a macro call");
    ArenaVector<Node> operands(sandbox_);
    operands.AppendRange(call.operands);
    operands.Append(ParseMacroBody("caller", parameters, "endcall"));
    ArenaVector<Value> keyword_names(sandbox_);
    keyword_names.AppendRange(call.keyword_names);
    keyword_names.Append(expressions_.CreateString("caller"));
    call.operands = operands.span();
    call.keyword_names = keyword_names.span();
    return expressions_.CreateNode(call);
  }

  // `{% with a = x %}` calls an anonymous macro, whose parameter is `a`, with `x`.
  Node ParseWith() {
    ArenaVector<Parameter> parameters(sandbox_);
    ArenaVector<Node> operands(sandbox_);
    operands.Append(nullptr);
    while (tokens_.PeekToken().kind != TokenKind::kBlockEnd) {
      if (parameters.size() > 0) tokens_.ExpectToken(",");
      parameters.Append(ParseParameterName());
      tokens_.ExpectToken("=");
      operands.Append(expressions_.ParseExpression());
    }
    operands.span().front() =
        CreateMacro({"with", parameters.span(), ParseCapturedBody("endwith")});
    return expressions_.CreateNode({.kind = Expression::Kind::kCall, .operands = operands.span()});
  }

  Sandbox& sandbox_;
  TokenStream tokens_;
  Program program_;
  ExpressionParser expressions_;
  bool is_in_loop_ = false;
};

}  // namespace

Program ParseProgram(Sandbox& sandbox, absl::string_view source) {
  return StatementParser(sandbox, source).ParseTemplate();
}

}  // namespace caravan::jinja
