#include "server/api/openai/service.h"

#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/ordered_json.h"
#include "base/status.h"
#include "server/api/generation_account.h"
#include "server/api/openai/json_text.h"
#include "server/api/openai/request.h"
#include "server/api/openai/responder.h"
#include "server/api/token_text.h"
#include "server/engine/request_log.h"

namespace caravan {
namespace {

// The translation of a parsed body is at most as large as the parsed body.
absl::Status ChargeParsedBody(absl::string_view body, CallContext& call) {
  return call.working_memory.Resize(2 * EstimateOrderedJsonBytes(body),
                                    ChargePriority::kNewRequest);
}

// Appends `text` to `json`, and first adds any growth of its capacity to the working memory.
absl::Status AppendChargedText(absl::string_view text, std::string& json, CallContext& call) {
  if (const size_t num_bytes = json.size() + text.size(); num_bytes > json.capacity()) {
    RETURN_IF_ERROR(call.working_memory.AddBytes(2 * num_bytes, ChargePriority::kNewRequest));
    json.reserve(2 * num_bytes);
  }
  json.append(text.data(), text.size());
  return absl::OkStatus();
}

absl::StatusOr<std::string> ConcatenateFragments(JsonFragments fragments, CallContext& call) {
  std::string json;
  for (const std::string& fragment : fragments) {
    RETURN_IF_ERROR(AppendChargedText(fragment, json, call));
  }
  return json;
}

JsonFragments GenerateTokenizeResponse(const std::vector<TokenId>& token_ids,
                                       bool return_token_strs, const LoadedModel& model) {
  co_yield absl::StrCat(R"({"count":)", token_ids.size(), R"(,"max_model_len":)",
                        model.GetEffectiveMaxSeqLen(), R"(,"tokens":)");
  co_yield std::ranges::elements_of(GenerateTokenIdArray(token_ids));
  if (!return_token_strs) {
    co_yield R"(,"token_strs":null})";
    co_return;
  }
  co_yield R"(,"token_strs":[)";
  for (int i = 0; i < token_ids.size(); ++i) {
    co_yield absl::StrCat(i == 0 ? "" : ",",
                          QuoteJsonText(GetTokenBytes(*model.tokenizer, token_ids[i])));
  }
  co_yield "]}";
}

JsonFragments GenerateDetokenizeResponse(absl::string_view text) {
  co_yield R"({"prompt":")";
  co_yield std::ranges::elements_of(GenerateEscapedText(text));
  co_yield "\"}";
}

}  // namespace

OpenAiService::OpenAiService(const LoadedModel& model, Engine& engine)
    : model_(model), engine_(engine), start_unix_seconds_(absl::ToUnixSeconds(absl::Now())) {}

absl::StatusOr<OpenAiResponse> OpenAiService::SubmitGeneration(OpenAiEndpoint endpoint,
                                                               absl::string_view body,
                                                               CallContext& call) const {
  RETURN_IF_ERROR(ChargeParsedBody(body, call));
  absl::StatusOr<OpenAiRequest> request =
      ParseOpenAiRequest(endpoint, body, model_, call.request_id);
  if (call.log_entry != nullptr) call.log_entry->SetRequestId(call.request_id);
  RETURN_IF_ERROR(request.status());
  call.working_memory.ShrinkTo(call.working_memory.num_bytes() / 2);

  OpenAiResponse response = {.is_event_stream = request->options.stream};
  ASSIGN_OR_RETURN(response.responder,
                   OpenAiResponder::SubmitRequest(*std::move(request), model_, engine_, call));
  return response;
}

absl::StatusOr<std::string> OpenAiService::HandleRender(OpenAiEndpoint endpoint,
                                                        absl::string_view body,
                                                        CallContext& call) const {
  RETURN_IF_ERROR(ChargeParsedBody(body, call));
  std::string request_id;
  ASSIGN_OR_RETURN(OpenAiRequest request, ParseOpenAiRequest(endpoint, body, model_, request_id));
  call.working_memory.ShrinkTo(call.working_memory.num_bytes() / 2);
  // As in vLLM, a chat yields one object, and a completion yields one for each prompt.
  const bool is_array = endpoint == OpenAiEndpoint::kCompletions;
  std::string json = is_array ? "[" : "";
  for (int index = 0; index < request.prompts.size(); ++index) {
    request.generation.prompt = std::move(request.prompts[index].text);
    request.generation.prompt_token_ids = std::move(request.prompts[index].token_ids);
    const absl::StatusOr<ValidatedRequest> validated =
        PrepareRequest(request.generation, model_, call);
    RETURN_IF_ERROR(
        TranslateValidationError(validated.status(), endpoint,
                                 request.prompts.size() > 1 ? std::optional(index) : std::nullopt));
    const std::vector<TokenId>& token_ids = validated->params.prompt;
    RETURN_IF_ERROR(call.working_memory.AddBytes(token_ids.capacity() * sizeof(TokenId),
                                                 ChargePriority::kNewRequest));
    RETURN_IF_ERROR(
        AppendChargedText(index == 0 ? R"({"token_ids":)" : R"(},{"token_ids":)", json, call));
    for (const std::string& fragment : GenerateTokenIdArray(token_ids)) {
      RETURN_IF_ERROR(AppendChargedText(fragment, json, call));
    }
  }
  RETURN_IF_ERROR(AppendChargedText(is_array ? "}]" : "}", json, call));
  return json;
}

absl::StatusOr<std::string> OpenAiService::HandleTokenize(absl::string_view body,
                                                          CallContext& call) const {
  RETURN_IF_ERROR(ChargeParsedBody(body, call));
  ASSIGN_OR_RETURN(const OpenAiTokenizeRequest request, ParseTokenizeRequest(body, model_));
  call.working_memory.ShrinkTo(call.working_memory.num_bytes() / 2);
  const bool add_special_tokens = request.add_special_tokens.value_or(request.prompt.has_value());
  const MemoryReserver reserve_memory = CreateMemoryReserver(call);
  const absl::StatusOr<std::vector<TokenId>> token_ids =
      request.prompt
          ? ValidateAndTokenize(*request.prompt, add_special_tokens, model_, reserve_memory)
          : ValidateAndTokenizeChat(request.chat, add_special_tokens, model_, reserve_memory);
  RETURN_IF_ERROR(TranslateValidationError(token_ids.status(), OpenAiEndpoint::kCompletions));
  call.working_memory.ShrinkTo(EstimateOrderedJsonBytes(body) +
                               token_ids->capacity() * sizeof(TokenId));
  return ConcatenateFragments(
      GenerateTokenizeResponse(*token_ids, request.return_token_strs, model_), call);
}

absl::StatusOr<std::string> OpenAiService::HandleDetokenize(absl::string_view body,
                                                            CallContext& call) const {
  RETURN_IF_ERROR(ChargeParsedBody(body, call));
  ASSIGN_OR_RETURN(const std::vector<TokenId> token_ids, ParseDetokenizeRequest(body, model_));
  call.working_memory.ShrinkTo(token_ids.capacity() * sizeof(TokenId));
  const absl::StatusOr<std::string> text = ValidateAndDetokenize(
      token_ids, /*skip_special_tokens=*/false, model_, CreateMemoryReserver(call));
  RETURN_IF_ERROR(TranslateValidationError(text.status(), OpenAiEndpoint::kCompletions));
  return ConcatenateFragments(GenerateDetokenizeResponse(*text), call);
}

std::string OpenAiService::ListModels() const {
  std::string json = absl::StrCat(R"({"object":"list","data":[)", FormatModel(model_.name));
  for (const std::string& name : model_.adapters->ListNames()) {
    absl::StrAppend(&json, ",", FormatModel(name));
  }
  return json + "]}";
}

absl::StatusOr<std::string> OpenAiService::GetModel(absl::string_view name) const {
  RETURN_IF_ERROR(CheckModelName(name, model_));
  return FormatModel(name);
}

// As in vLLM, an adapter's parent is the base model. Its root is its name, so no path is disclosed.
std::string OpenAiService::FormatModel(absl::string_view name) const {
  const std::string quoted_name = QuoteJsonText(name);
  return absl::StrCat(R"({"id":)", quoted_name, R"(,"object":"model","created":)",
                      start_unix_seconds_, R"(,"owned_by":"caravan","root":)", quoted_name,
                      R"(,"parent":)", name == model_.name ? "null" : QuoteJsonText(model_.name),
                      R"(,"max_model_len":)", model_.GetEffectiveMaxSeqLen(), R"(,"vocab_size":)",
                      model_.config.vocab_size, "}");
}

}  // namespace caravan
