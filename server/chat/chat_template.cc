#include "server/chat/chat_template.h"

#include <optional>
#include <set>
#include <utility>

#include "absl/memory/memory.h"
#include "base/status.h"
#include "model/tokenizer/tokenizer.h"
#include "server/chat/chat_format.h"
#include "server/chat/chat_template_files.h"
#include "server/chat/chat_template_rendering.h"
#include "server/chat/turn_markers.h"

namespace caravan {
namespace {

struct TemplateVariant {
  std::string source;
  absl::StatusOr<jinja::Template> compiled_template;
  const ReasoningFormat* reasoning_format = nullptr;
};

absl::Status MakeUnusableTemplateError(const absl::Status& cause) {
  return absl::FailedPreconditionError(
      absl::StrCat("the chat template is unusable: ", cause.message()));
}

TemplateVariant CompileVariant(const ChatTemplateSource& source) {
  absl::StatusOr<jinja::Template> compiled_template = jinja::Template::Compile(source.text);
  if (compiled_template.ok()) {
    return {source.text, std::move(compiled_template), DetectReasoningFormat(source.text)};
  }
  return {source.text,
          MakeUnusableTemplateError(WithContext(source.name, compiled_template.status()))};
}

}  // namespace

struct ChatTemplate::State {
  State(const Tokenizer& tokenizer, const absl::StatusOr<ChatTemplateSources>& sources)
      : tokenizer(tokenizer) {
    if (!sources.ok()) {
      default_variant.compiled_template = MakeUnusableTemplateError(sources.status());
      return;
    }
    if (sources->default_template) default_variant = CompileVariant(*sources->default_template);
    if (sources->tool_use_template) tool_use_variant = CompileVariant(*sources->tool_use_template);
    std::set<TokenId> marker_ids;
    for (const bool has_tools : {false, true}) {
      const auto& compiled_template = SelectVariant(has_tools).compiled_template;
      if (compiled_template.ok())
        marker_ids.merge(DetectTurnMarkers(*compiled_template, tokenizer));
    }
    turn_marker_ids.assign_range(marker_ids);
  }

  const TemplateVariant& SelectVariant(bool has_tools) const {
    return has_tools && tool_use_variant ? *tool_use_variant : default_variant;
  }

  const Tokenizer& tokenizer;
  TemplateVariant default_variant = {
      .compiled_template = absl::FailedPreconditionError(
          "the model has no chat template; send a prompt, or start the server with "
          "`chat_template`")};
  std::optional<TemplateVariant> tool_use_variant;
  std::vector<TokenId> turn_marker_ids;
};

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(
    const Tokenizer& tokenizer, const std::filesystem::path& override_path) {
  const absl::StatusOr<ChatTemplateSources> sources = override_path.empty()
                                                          ? FindChatTemplates(tokenizer.files())
                                                          : ReadChatTemplates(override_path);
  if (!override_path.empty()) RETURN_IF_ERROR(sources.status());
  return absl::WrapUnique(new ChatTemplate(std::make_unique<State>(tokenizer, sources)));
}

std::unique_ptr<ChatTemplate> ChatTemplate::Create(const Tokenizer& tokenizer,
                                                   absl::string_view name,
                                                   absl::string_view source) {
  const ChatTemplateSources sources = {ChatTemplateSource{std::string(name), std::string(source)}};
  return absl::WrapUnique(new ChatTemplate(std::make_unique<State>(tokenizer, sources)));
}

ChatTemplate::ChatTemplate(std::unique_ptr<const State> state) : state_(std::move(state)) {}

ChatTemplate::~ChatTemplate() = default;

absl::Status ChatTemplate::GetStatus(bool has_tools) const {
  return state_->SelectVariant(has_tools).compiled_template.status();
}

absl::string_view ChatTemplate::GetSource(bool has_tools) const {
  return state_->SelectVariant(has_tools).source;
}

bool ChatTemplate::UsesVariable(absl::string_view name, bool has_tools) const {
  const auto& compiled_template = state_->SelectVariant(has_tools).compiled_template;
  return compiled_template.ok() && compiled_template->ReadsVariable(name);
}

absl::StatusOr<ChatPrompt> ChatTemplate::RenderPrompt(const ChatTemplateInput& input) const {
  const TemplateVariant& variant = state_->SelectVariant(HasTools(input));
  RETURN_IF_ERROR(variant.compiled_template.status());
  const Tokenizer& tokenizer = state_->tokenizer;
  int64_t peak_bytes = 0;
  const auto reserve_memory = [&](int64_t total_bytes) {
    if (!input.reserve_memory || total_bytes <= peak_bytes) return absl::OkStatus();
    peak_bytes = total_bytes;
    return input.reserve_memory(total_bytes);
  };
  ASSIGN_OR_RETURN(jinja::RenderedText rendered,
                   RenderConversation(*variant.compiled_template, tokenizer.named_tokens(), input,
                                      reserve_memory));
  // Encoding may copy the ranges into a vector whose capacity is up to twice its size.
  RETURN_IF_ERROR(reserve_memory(rendered.text.capacity() +
                                 3 * rendered.caller_ranges.capacity() * sizeof(ByteRange) +
                                 Tokenizer::EstimateEncodingBytes(rendered.text)));
  ChatPrompt prompt = {.ends_in_reasoning =
                           variant.reasoning_format != nullptr &&
                           EndsInReasoning(rendered, input, *variant.reasoning_format)};
  ASSIGN_OR_RETURN(prompt.token_ids,
                   tokenizer.EncodeWithUntrustedRanges(rendered.text, rendered.caller_ranges,
                                                       state_->turn_marker_ids));
  prompt.text = std::move(rendered.text);
  return prompt;
}

}  // namespace caravan
