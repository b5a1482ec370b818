#include "server/chat/chat_constraint.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/ordered_json.h"
#include "server/chat/tool_call_syntax.h"

namespace caravan {
namespace {

using Kind = Constraint::Kind;

Constraint MakeTextNode(Kind kind, absl::string_view text) {
  return {.kind = kind, .text = std::string(text)};
}

Constraint MakeLiteral(absl::string_view text) { return MakeTextNode(Kind::kLiteral, text); }

Constraint MakeMarker(absl::string_view text) {
  return MakeTextNode(text.empty() ? Kind::kLiteral : Kind::kMarker, text);
}

// Omits the children that are empty literals.
template <typename... Children>
Constraint MakeParentNode(Kind kind, Children... children) {
  Constraint parent = {.kind = kind};
  (parent.children.push_back(std::move(children)), ...);
  std::erase_if(parent.children, [](const Constraint& child) {
    return child.kind == Kind::kLiteral && child.text.empty();
  });
  return parent;
}

Constraint BuildArgumentsConstraint(const ToolDefinition& tool, int tool_index) {
  if (tool.parameters.empty()) return MakeLiteral("{}");
  absl::StatusOr<OrderedJson> schema = ParseOrderedJson(tool.parameters);
  if (!schema.ok() || schema->empty()) return MakeLiteral("{}");
  // Without a type, a schema would also match a string or a number.
  (*schema)["type"] = "object";
  return {.kind = Kind::kJsonSchema,
          .text = schema->dump(),
          .field = absl::StrFormat("tools[%d].function.parameters", tool_index)};
}

// Matches one call, without its call_marker.
Constraint BuildCallBody(const ChatRequest& request, ToolCallFormat format) {
  const ToolCallSyntax syntax = GetToolCallSyntax(format);
  const ToolChoice& choice = request.tool_choice;
  const Constraint call_id =
      format == ToolCallFormat::kMistralCallId
          ? MakeParentNode(Kind::kOptional, MakeMarker(kMistralIdMarker),
                           MakeTextNode(Kind::kRegex,
                                        absl::StrFormat("[a-zA-Z0-9]{%d}", kMistralCallIdLength)))
          : MakeLiteral("");
  Constraint functions = {.kind = Kind::kAlternatives};
  for (int i = 0; i < request.tools.size(); ++i) {
    const ToolDefinition& tool = request.tools[i];
    if (choice.mode == ToolChoice::Mode::kFunction && tool.name != choice.function_name) continue;
    const bool enforces_schema = tool.strict || choice.mode != ToolChoice::Mode::kAuto;
    functions.children.push_back(
        MakeParentNode(Kind::kSequence, MakeLiteral(absl::StrCat(tool.name, syntax.name_suffix)),
                       call_id, MakeMarker(syntax.arguments_marker),
                       enforces_schema ? BuildArgumentsConstraint(tool, i)
                                       : Constraint{.kind = Kind::kJsonObject}));
  }
  return MakeParentNode(Kind::kSequence, MakeLiteral(syntax.name_prefix), std::move(functions),
                        MakeLiteral(syntax.call_suffix), MakeMarker(syntax.call_end_marker));
}

// Matches a list of calls. With `allows_leading_text`, any text may precede its first marker.
Constraint BuildCallList(const ChatRequest& request, ToolCallFormat format,
                         bool allows_leading_text) {
  const ToolCallSyntax syntax = GetToolCallSyntax(format);
  const Constraint body = BuildCallBody(request, format);
  // Llama 3's templates have one call in each turn.
  const bool allows_several_calls = request.parallel_tool_calls &&
                                    request.tool_choice.mode != ToolChoice::Mode::kFunction &&
                                    format != ToolCallFormat::kLlama3;
  Constraint additional_calls =
      allows_several_calls ? MakeParentNode(Kind::kZeroOrMore, MakeLiteral(syntax.call_separator),
                                            MakeMarker(syntax.call_marker), body)
                           : MakeLiteral("");
  // A SentencePiece model writes a space after the marker.
  Constraint space = syntax.list_marker.empty() ? MakeLiteral("")
                                                : MakeParentNode(Kind::kOptional, MakeLiteral(" "));
  Constraint list =
      MakeParentNode(Kind::kSequence, MakeMarker(syntax.list_marker), std::move(space),
                     MakeLiteral(syntax.list_prefix), MakeMarker(syntax.call_marker), body,
                     std::move(additional_calls), MakeLiteral(syntax.list_suffix));
  if (format == ToolCallFormat::kLlama3) {
    return MakeParentNode(Kind::kSequence,
                          MakeParentNode(Kind::kOptional, MakeMarker(kLlamaPythonMarker)),
                          std::move(list));
  }
  if (allows_leading_text) list.children.front().kind = Kind::kUntilMarker;
  return list;
}

// Matches a text in which ToolCallParser finds no call.
Constraint BuildPlainTextConstraint(ToolCallFormat format) {
  if (format != ToolCallFormat::kLlama3) {
    return MakeTextNode(Kind::kTextWithoutMarker, GetToolCallMarkers(format).start_markers.front());
  }
  return MakeParentNode(Kind::kSequence, MakeTextNode(Kind::kRegex, R"([^{\[\s])"),
                        MakeTextNode(Kind::kTextWithoutMarker, kLlamaFunctionMarker));
}

// Matches the text that follows the reasoning.
std::optional<Constraint> BuildResponseConstraint(
    const ChatRequest& request, ToolCallFormat format,
    const std::optional<Constraint>& content_constraint) {
  if (format == ToolCallFormat::kNone) return content_constraint;
  if (request.tool_choice.mode != ToolChoice::Mode::kAuto) {
    return BuildCallList(request, format, /*allows_leading_text=*/false);
  }
  if (!content_constraint && std::ranges::none_of(request.tools, &ToolDefinition::strict))
    return std::nullopt;
  return MakeParentNode(
      Kind::kAlternatives,
      BuildCallList(request, format, /*allows_leading_text=*/!content_constraint),
      content_constraint ? *content_constraint : BuildPlainTextConstraint(format));
}

}  // namespace

std::optional<Constraint> BuildChatConstraint(const ChatRequest& request,
                                              const ChatOutputOptions& output_options,
                                              const std::optional<Constraint>& content_constraint) {
  std::optional<Constraint> constraint =
      BuildResponseConstraint(request, output_options.tool_call_format, content_constraint);
  if (!constraint) return std::nullopt;
  if (const ReasoningFormat* format = output_options.reasoning_format) {
    Constraint block =
        MakeParentNode(Kind::kSequence, MakeTextNode(Kind::kUntilMarker, format->end_marker),
                       MakeLiteral(format->separator));
    if (output_options.initial_reasoning_state == ReasoningParser::State::kBeforeBlock) {
      block = MakeParentNode(Kind::kOptional, MakeMarker(format->start_marker), std::move(block));
    }
    constraint = MakeParentNode(Kind::kSequence, std::move(block), *std::move(constraint));
  }
  constraint->field = content_constraint ? content_constraint->field : "tools";
  return constraint;
}

}  // namespace caravan
