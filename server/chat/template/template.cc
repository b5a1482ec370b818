#include "server/chat/template/template.h"

#include <memory>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "base/utf8.h"
#include "server/chat/template/interpreter.h"
#include "server/chat/template/parser.h"

namespace caravan::jinja {
namespace {

// A message may quote the caller's text, so it is truncated and escaped.
absl::Status ConvertToStatus(const TemplateError& error, const Sandbox& sandbox) {
  constexpr size_t kMaxMessageBytes = 500;
  const absl::string_view message = error.what();
  const absl::Status status =
      InvalidArgument("%s%s", EscapeControlCharacters(message.substr(0, kMaxMessageBytes)),
                      message.size() > kMaxMessageBytes ? "..." : "");
  return sandbox.line() == 0 ? status : WithContext(absl::StrCat("line ", sandbox.line()), status);
}

std::span<Value> CreateGlobals(Sandbox& sandbox, const Program& program, const Dict& variables) {
  const std::span<Value> globals(sandbox.AllocateArray<Value>(program.variables.size()),
                                 program.variables.size());
  for (const auto& [name, variable] : program.variables) {
    const Builtin* const function = FindGlobalFunction(name);
    std::construct_at(&globals[variable.symbol],
                      function ? Value::FromBuiltin(function)
                               : Value::MakeUndefined(Text::FromView(sandbox, name)));
  }
  for (const auto& [name, value] : variables.entries()) {
    const auto variable = program.variables.find(name.text().view());
    if (variable != program.variables.end()) globals[variable->second.symbol] = value;
  }
  return globals;
}

RenderedText CopyOutput(Sandbox& sandbox, Text output) {
  ArenaVector<ByteRange> ranges(sandbox);
  for (size_t end = 0; end < output.size();) {
    const size_t start = output.FindOrigin(Origin::kCaller, end);
    end = output.FindOrigin(Origin::kTemplate, start);
    if (start < end) ranges.Append({start, end});
  }
  sandbox.ReserveBytes(output.size() + ranges.span().size_bytes());
  return {std::string(output.view()), {std::from_range, ranges.span()}};
}

}  // namespace

Template::Template() = default;
Template::Template(Template&&) noexcept = default;
Template& Template::operator=(Template&&) noexcept = default;
Template::~Template() = default;

absl::StatusOr<Template> Template::Compile(absl::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("the template has %d bytes, but the limit is %d", source.size(),
                           kMaxSourceBytes);
  }
  RETURN_IF_ERROR(CheckUtf8("the template", source));
  Template result;
  result.arena_ = std::make_unique<Sandbox>(Limits{.max_depth = 200});
  try {
    result.program_ = std::make_unique<Program>(ParseProgram(*result.arena_, source));
  } catch (const TemplateError& error) {
    return ConvertToStatus(error, *result.arena_);
  }
  return result;
}

absl::StatusOr<RenderedText> Template::Render(DefineVariables define_variables,
                                              const RenderOptions& options) const {
  Sandbox sandbox(options.limits, options.reserve_memory, options.wall_time);
  try {
    Dict* const variables = Dict::Create(sandbox);
    define_variables(sandbox, *variables);
    Interpreter interpreter(sandbox, CreateGlobals(sandbox, *program_, *variables));
    return CopyOutput(sandbox, interpreter.RenderBody(program_->body, /*scope=*/nullptr));
  } catch (const TemplateError& error) {
    RETURN_IF_ERROR(sandbox.reservation_status());
    return ConvertToStatus(error, sandbox);
  }
}

bool Template::ReadsVariable(absl::string_view name) const {
  const auto variable = program_->variables.find(name);
  return variable != program_->variables.end() && variable->second.read_count > 0;
}

}  // namespace caravan::jinja
