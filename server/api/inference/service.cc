#include "server/api/inference/service.h"

#include <span>
#include <utility>
#include <vector>

#include "server/api/generation_responder.h"
#include "server/api/inference/chat.h"
#include "server/api/inference/request.h"
#include "server/api/inference/response.h"
#include "server/api/proto_fields.h"
#include "server/engine/request_validator.h"

namespace caravan {
namespace {

StatusOrResponder<v1::GenerateResponse> SubmitGenerateRequest(const v1::GenerateRequest& request,
                                                              DeliveryMode mode,
                                                              const LoadedModel& model,
                                                              Engine& engine, CallContext& call) {
  ASSIGN_OR_RETURN(const GenerationRequest generation_request, TranslateGenerateRequest(request));
  ASSIGN_OR_RETURN(ValidatedRequest validated, PrepareRequest(generation_request, model, call));
  InferenceResponseBuilder builder(
      validated, /*split_messages=*/mode == DeliveryMode::kStreaming,
      request.include_logprob_text() ? model.tokenizer.get() : nullptr);
  if (request.include_prompt_token_ids()) builder.SetPromptTokenIds(validated.params.prompt);
  return GenerationResponder<InferenceResponseBuilder>::SubmitRequest(
      engine, std::move(validated), std::move(builder), mode, call);
}

absl::StatusOr<std::vector<TokenId>> TokenizeTextOrChat(const v1::TokenizeRequest& request,
                                                        const LoadedModel& model,
                                                        CallContext& call) {
  ASSIGN_OR_RETURN(const ChatRequest chat, TranslateChatFields(request));
  RETURN_IF_ERROR(CheckChatFieldsHaveMessages(chat));
  const bool is_text = chat.messages.empty();
  const bool add_special_tokens = GET_OPTIONAL_FIELD(request, add_special_tokens).value_or(is_text);
  const MemoryReserver reserve_memory = CreateMemoryReserver(call);
  if (is_text)
    return ValidateAndTokenize(request.text(), add_special_tokens, model, reserve_memory);
  if (!request.text().empty()) return InvalidArgument("text and messages are both set");
  return ValidateAndTokenizeChat(chat, add_special_tokens, model, reserve_memory);
}

}  // namespace

InferenceService::InferenceService(const ServiceContext& context)
    : RpcService("caravan.v1.Inference"), model_(context.model), engine_(context.engine) {
  AddResponderMethod("Generate", CallKind::kGeneration, &InferenceService::HandleGenerate);
  AddResponderMethod("GenerateStream", CallKind::kGeneration,
                     &InferenceService::HandleGenerateStream);
  AddQueryMethod("Tokenize", &InferenceService::HandleTokenize);
  AddQueryMethod("Detokenize", &InferenceService::HandleDetokenize);
  AddQueryMethod("GetModelInfo", &InferenceService::HandleGetModelInfo);
}

StatusOrResponder<v1::GenerateResponse> InferenceService::HandleGenerate(
    const v1::GenerateRequest& request, CallContext& call) {
  return SubmitGenerateRequest(request, DeliveryMode::kOnCompletion, model_, engine_, call);
}

StatusOrResponder<v1::GenerateResponse> InferenceService::HandleGenerateStream(
    const v1::GenerateRequest& request, CallContext& call) {
  return SubmitGenerateRequest(request, DeliveryMode::kStreaming, model_, engine_, call);
}

absl::Status InferenceService::HandleTokenize(const v1::TokenizeRequest& request, CallContext& call,
                                              v1::TokenizeResponse& response) {
  ASSIGN_OR_RETURN(const std::vector<TokenId> token_ids, TokenizeTextOrChat(request, model_, call));
  response.mutable_token_ids()->Add(token_ids.begin(), token_ids.end());
  return absl::OkStatus();
}

absl::Status InferenceService::HandleDetokenize(const v1::DetokenizeRequest& request,
                                                CallContext& call,
                                                v1::DetokenizeResponse& response) {
  const std::span<const TokenId> token_ids(request.token_ids().data(), request.token_ids_size());
  ASSIGN_OR_RETURN(*response.mutable_text(),
                   ValidateAndDetokenize(token_ids, request.skip_special_tokens(), model_,
                                         CreateMemoryReserver(call)));
  return absl::OkStatus();
}

absl::Status InferenceService::HandleGetModelInfo(const v1::GetModelInfoRequest& /*request*/,
                                                  CallContext& /*call*/,
                                                  v1::GetModelInfoResponse& response) {
  response.set_model(model_.name);
  response.set_vocab_size(model_.config.vocab_size);
  response.set_max_seq_len(model_.GetEffectiveMaxSeqLen());
  for (const TokenId token_id : model_.config.eos_token_ids) response.add_eos_token_ids(token_id);
  response.set_device(model_.sharded_model->GetDescription());
  response.set_tokens_per_block(model_.scheduler_options.cache.tokens_per_block);
  response.set_kv_cache_blocks(model_.scheduler_options.cache.num_device_blocks);
  response.set_server_version(CARAVAN_VERSION);
  for (const std::string& name : model_.adapters->ListNames()) response.add_adapters(name);
  return absl::OkStatus();
}

}  // namespace caravan
