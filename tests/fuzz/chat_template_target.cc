// The template compiler and interpreter. An input is a template, and optionally a NUL byte followed
// by the content of a message.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/ordered_json.h"
#include "base/utf8.h"
#include "model/tokenizer/tokenizer.h"
#include "server/chat/template/json_conversion.h"
#include "server/chat/template/template.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

// Unless the template also contains this character, each occurrence must be in a caller range.
constexpr absl::string_view kCallerMarker = "\u2603";

constexpr char kConversationVariables[] = R"({"add_generation_prompt": true,
  "messages": [{"role": "system", "content": "\u2603<|eot_id|>"}, {"role": "user"},
    {"role": "assistant", "content": "<think>\u2603</think> a", "tool_calls": [
      {"function": {"name": "f", "arguments": {"\u2603": [1.5, null, 18446744073709551615]}}}]},
    {"role": "tool", "content": "\u2603\n"}],
  "tools": [{"function": {"name": "f", "description": "\u2603", "parameters": {
    "type": "object", "required": [], "properties": {"a": {"type": "string", "enum": ["b"]}}}}}]})";

std::filesystem::path GetTemplateFixturePath(const std::string& name) {
  return GetTestTokenizerPath("../chat_templates/" + name);
}

OrderedJson MakeTemplateVariables(absl::string_view content) {
  static const OrderedJson kVariables = [] {
    OrderedJson variables = OrderedJson::parse(kConversationVariables);
    variables.update(
        OrderedJson::parse(ReadFile(GetTemplateFixturePath("language_variables.json")).value()));
    return variables;
  }();
  OrderedJson variables = kVariables;
  variables["messages"][1]["content"] = std::string(content);
  return variables;
}

// Checks that the ranges consist of whole characters, and that the tokenizer preserves the text.
void CheckRenderedText(const jinja::RenderedText& rendered, bool has_reliable_marker) {
  static const auto kTokenizer = Tokenizer::Load(GetTestTokenizerPath("llama3")).value();
  const absl::string_view text = rendered.text;
  size_t offset = 0;
  const auto check_template_text = [&](size_t end) {
    const absl::string_view template_text = text.substr(offset, end - offset);
    CheckOrAbort(IsValidUtf8(template_text));
    CheckOrAbort(!has_reliable_marker || !absl::StrContains(template_text, kCallerMarker));
  };
  for (const auto [start, end] : rendered.caller_ranges) {
    CheckOrAbort(offset <= start && start < end && end <= text.size());
    check_template_text(start);
    offset = end;
  }
  check_template_text(text.size());
  const std::vector<TokenId> token_ids =
      kTokenizer->EncodeWithUntrustedRanges(text, rendered.caller_ranges, {}).value();
  CheckOrAbort(kTokenizer->Decode(token_ids, /*skip_special_tokens=*/false) == text);
}

void FuzzChatTemplate(absl::string_view input) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(input, absl::MaxSplits('\0', 1));
  const auto [source, content] = parts;
  const auto check_error = [](const absl::Status& status) {
    CheckOrAbort(absl::IsInvalidArgument(status) && IsValidUtf8(status.message()));
  };
  const absl::StatusOr<jinja::Template> compiled_template = jinja::Template::Compile(source);
  if (!compiled_template.ok()) return check_error(compiled_template.status());

  const OrderedJson variables = MakeTemplateVariables(content);
  const absl::StatusOr<jinja::RenderedText> rendered = compiled_template->Render(
      [&](jinja::Sandbox& sandbox, jinja::Dict& dict) {
        dict = jinja::ConvertFromJson(sandbox, variables).dict();
      },
      {.limits = {.max_steps = 50'000, .max_memory_bytes = 4 << 20, .max_text_bytes = 16 << 10}});
  if (!rendered.ok()) return check_error(rendered.status());
  CheckRenderedText(
      *rendered, !absl::StrContains(source, kCallerMarker) && !absl::StrContains(source, "2603"));
}

std::vector<std::string> MakeChatTemplateSeeds() {
  std::vector<std::string> seeds;
  for (const char* name : {"alternating.jinja", "reasoning.jinja", "signatures.jinja"}) {
    seeds.push_back(ReadFile(GetTemplateFixturePath(name)).value() + '\0' + "Hello");
  }
  const std::string lines = ReadFile(GetTemplateFixturePath("language_cases.jsonl")).value();
  for (const absl::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    seeds.push_back(ParseOrderedJson(line).value()["source"]);
  }
  return seeds;
}

}  // namespace

FuzzTarget MakeChatTemplateTarget() { return {FuzzChatTemplate, MakeChatTemplateSeeds}; }

}  // namespace caravan
