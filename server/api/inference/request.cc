#include "server/api/inference/request.h"

#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/api/inference/chat.h"
#include "server/api/proto_fields.h"

namespace caravan {
namespace {

GenerationRequest::Sampling TranslateSampling(const v1::Sampling& sampling) {
  GenerationRequest::Sampling result = TranslateCommonSamplingFields(sampling);
  result.logit_bias.assign(sampling.logit_bias().begin(), sampling.logit_bias().end());
  return result;
}

GenerationRequest::Retention TranslateRetention(const v1::Retention& retention) {
  GenerationRequest::Retention result = {
      .decode_priority = GET_OPTIONAL_FIELD(retention, decode_priority),
      .decode_duration_ms = GET_OPTIONAL_FIELD(retention, decode_duration_ms)};
  for (const v1::Retention::Range& range : retention.ranges()) {
    result.ranges.push_back({.token_start = range.token_start(),
                             .token_end = GET_OPTIONAL_FIELD(range, token_end),
                             .priority = GET_OPTIONAL_FIELD(range, priority),
                             .duration_ms = GET_OPTIONAL_FIELD(range, duration_ms)});
  }
  return result;
}

absl::StatusOr<Constraint> TranslateConstraintMessage(const v1::Constraint& message) {
  using Kind = Constraint::Kind;
  Constraint constraint = {.choices = {message.choices().begin(), message.choices().end()}};
  std::vector<absl::string_view> fields;
  const auto select_kind = [&](absl::string_view field, Kind kind, const std::string& text = "") {
    fields.push_back(field);
    constraint.kind = kind;
    constraint.text = text;
    constraint.field = absl::StrCat("constraint.", field);
  };
  if (message.has_json_schema())
    select_kind("json_schema", Kind::kJsonSchema, message.json_schema());
  if (message.has_regex()) select_kind("regex", Kind::kRegex, message.regex());
  if (message.has_grammar()) select_kind("grammar", Kind::kGrammar, message.grammar());
  if (!message.choices().empty()) select_kind("choices", Kind::kChoices);
  if (message.json_object()) select_kind("json_object", Kind::kJsonObject);
  if (fields.size() == 1) return constraint;
  return InvalidArgument(
      "constraint must set exactly one of json_schema, regex, grammar, choices and json_object, "
      "but sets %s",
      fields.empty() ? "none" : absl::StrJoin(fields, " and "));
}

}  // namespace

absl::StatusOr<GenerationRequest> TranslateGenerateRequest(const v1::GenerateRequest& request) {
  GenerationRequest result = {
      .prompt = request.prompt(),
      .prompt_token_ids = {request.prompt_token_ids().begin(), request.prompt_token_ids().end()},
      .add_special_tokens = GET_OPTIONAL_FIELD(request, add_special_tokens),
      .max_tokens = GET_OPTIONAL_FIELD(request, max_tokens),
      .min_tokens = request.min_tokens(),
      .ignore_eos = request.ignore_eos(),
      .n = GET_OPTIONAL_FIELD(request, n),
      .stop = {request.stop().begin(), request.stop().end()},
      .stop_token_ids = {request.stop_token_ids().begin(), request.stop_token_ids().end()},
      .bad_words = {request.bad_words().begin(), request.bad_words().end()},
      .logprobs = GET_OPTIONAL_FIELD(request, logprobs),
      .prompt_logprobs = GET_OPTIONAL_FIELD(request, prompt_logprobs),
      .cache_salt = request.cache_salt(),
      .priority = GET_OPTIONAL_FIELD(request, priority),
      .sampling = TranslateSampling(request.sampling()),
      .retention = TranslateRetention(request.retention()),
      .adapter = request.adapter(),
      .kv_peer = request.kv_peer()};
  ASSIGN_OR_RETURN(result.chat, TranslateChatFields(request));
  if (request.has_constraint()) {
    ASSIGN_OR_RETURN(result.constraint, TranslateConstraintMessage(request.constraint()));
  }
  return result;
}

}  // namespace caravan
