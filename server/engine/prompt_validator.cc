#include "server/engine/prompt_validator.h"

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/sha256.h"
#include "base/status.h"
#include "server/chat/chat_renderer.h"

namespace caravan {
namespace {

// Checks the size of `text`, and reserves the memory that Tokenizer::Encode needs for it.
absl::Status ReserveEncodingMemory(absl::string_view field, absl::string_view text,
                                   const MemoryReserver& reserve_memory) {
  RETURN_IF_ERROR(CheckFieldSize(field, text.size(), kMaxTextBytes, "bytes"));
  return ReserveBytes(reserve_memory, Tokenizer::EstimateEncodingBytes(text));
}

absl::Status CheckPromptLength(absl::string_view field, size_t num_tokens,
                               const LoadedModel& model) {
  const int max_seq_len = model.GetEffectiveMaxSeqLen();
  if (num_tokens < max_seq_len) return absl::OkStatus();
  const KvCacheOptions& cache = model.scheduler_options.cache;
  const std::string limit_name =
      max_seq_len == model.max_seq_len
          ? "the context"
          : absl::StrFormat("the KV pool of %d blocks of %d", cache.num_device_blocks,
                            cache.tokens_per_block);
  return InvalidArgument(
      "%s has %d tokens, but %s has a capacity of %d tokens, and the output requires at least 1",
      field, num_tokens, limit_name, max_seq_len);
}

absl::Status CheckOnePromptField(const GenerationRequest& request) {
  std::vector<absl::string_view> fields;
  if (!request.prompt.empty()) fields.emplace_back("prompt");
  if (!request.prompt_token_ids.empty()) fields.emplace_back("prompt_token_ids");
  if (!request.chat.messages.empty()) fields.emplace_back("messages");
  if (fields.size() == 1) return CheckChatFieldsHaveMessages(request.chat);
  return InvalidArgument(
      "set exactly one of prompt and prompt_token_ids, or only messages; %s",
      fields.empty() ? "all are empty" : absl::StrJoin(fields, " and ") + " are set");
}

absl::StatusOr<RenderedChat> RenderChatPrompt(const ChatRequest& chat, bool add_special_tokens,
                                              const LoadedModel& model,
                                              const MemoryReserver& reserve_memory) {
  ASSIGN_OR_RETURN(RenderedChat rendered, model.chat_renderer->RenderChat(chat, reserve_memory));
  std::vector<TokenId>& token_ids = rendered.token_ids;
  if (add_special_tokens) token_ids = model.tokenizer->AddSpecialTokens(std::move(token_ids));
  if (token_ids.empty()) return InvalidArgument("the chat template renders messages as 0 tokens");
  RETURN_IF_ERROR(CheckTokenIds("messages", token_ids, model.config.vocab_size));
  return rendered;
}

absl::Status ValidateChat(const GenerationRequest& request, const LoadedModel& model,
                          const MemoryReserver& reserve_memory, RequestParams& params) {
  ASSIGN_OR_RETURN(RenderedChat rendered,
                   RenderChatPrompt(request.chat, request.add_special_tokens.value_or(false), model,
                                    reserve_memory));
  RETURN_IF_ERROR(CheckPromptLength("messages", rendered.token_ids.size(), model));
  params.prompt = std::move(rendered.token_ids);
  ChatOutputOptions& options = rendered.output_options;
  if (options.tool_call_format != ToolCallFormat::kNone) {
    // A template may render the ids, so a seeded conversation needs reproducible ids.
    options.call_id_seed = ComputeSha256Hex(
        absl::StrCat(params.sampling.seed, " ", absl::StrJoin(params.prompt, " ")));
  } else if (options.reasoning_format == nullptr) {
    return absl::OkStatus();
  }
  params.stop_after_tool_call = options.stop_after_tool_call;
  params.chat_output = std::make_shared<const ChatOutputOptions>(std::move(options));
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckTokenIds(absl::string_view field, std::span<const TokenId> token_ids,
                           int vocab_size) {
  for (const TokenId token_id : token_ids) {
    if (token_id < 0 || token_id >= vocab_size) {
      return InvalidArgument("%s has the token id %d, but the model's ids are 0 to %d", field,
                             token_id, vocab_size - 1);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TokenId>> TokenizeField(absl::string_view field, absl::string_view text,
                                                   bool add_special_tokens,
                                                   const LoadedModel& model) {
  absl::StatusOr<std::vector<TokenId>> tokens = model.tokenizer->Encode(text, add_special_tokens);
  RETURN_IF_ERROR(WithContext(field, tokens.status()));
  // A tokenizer may have added tokens for which the model has no embeddings.
  RETURN_IF_ERROR(CheckTokenIds(field, *tokens, model.config.vocab_size));
  return tokens;
}

absl::Status CheckChatFieldsHaveMessages(const ChatRequest& chat) {
  if (!chat.messages.empty()) return absl::OkStatus();
  for (const auto& [field, is_set] : std::initializer_list<std::pair<const char*, bool>>{
           {"tools", !chat.tools.empty()},
           {"tool_choice", chat.tool_choice.mode != ToolChoice::Mode::kAuto},
           {"parallel_tool_calls", !chat.parallel_tool_calls},
           {"chat_template_kwargs", !chat.chat_template_kwargs.empty()},
           {"add_generation_prompt", chat.add_generation_prompt.has_value()},
           {"continue_final_message", chat.continue_final_message}}) {
    if (is_set) return InvalidArgument("%s is set, but messages is empty", field);
  }
  return absl::OkStatus();
}

absl::Status ValidatePrompt(const GenerationRequest& request, const LoadedModel& model,
                            const MemoryReserver& reserve_memory, RequestParams& params) {
  RETURN_IF_ERROR(CheckOnePromptField(request));
  if (!request.chat.messages.empty()) return ValidateChat(request, model, reserve_memory, params);
  const bool is_text = !request.prompt.empty();
  const absl::string_view field = is_text ? "prompt" : "prompt_token_ids";
  if (is_text) {
    RETURN_IF_ERROR(ReserveEncodingMemory(field, request.prompt, reserve_memory));
    const bool add_special_tokens = request.add_special_tokens.value_or(true);
    ASSIGN_OR_RETURN(params.prompt,
                     TokenizeField(field, request.prompt, add_special_tokens, model));
    if (params.prompt.empty()) {
      return InvalidArgument("prompt has %d bytes, but encodes to 0 tokens", request.prompt.size());
    }
  } else {
    RETURN_IF_ERROR(CheckTokenIds(field, request.prompt_token_ids, model.config.vocab_size));
    params.prompt = request.prompt_token_ids;
  }
  return CheckPromptLength(field, params.prompt.size(), model);
}

absl::StatusOr<std::vector<TokenId>> ValidateAndTokenize(absl::string_view text,
                                                         bool add_special_tokens,
                                                         const LoadedModel& model,
                                                         const MemoryReserver& reserve_memory) {
  RETURN_IF_ERROR(ReserveEncodingMemory("text", text, reserve_memory));
  return model.tokenizer->Encode(text, add_special_tokens);
}

absl::StatusOr<std::vector<TokenId>> ValidateAndTokenizeChat(const ChatRequest& chat,
                                                             bool add_special_tokens,
                                                             const LoadedModel& model,
                                                             const MemoryReserver& reserve_memory) {
  ASSIGN_OR_RETURN(RenderedChat rendered,
                   RenderChatPrompt(chat, add_special_tokens, model, reserve_memory));
  return std::move(rendered.token_ids);
}

absl::StatusOr<std::string> ValidateAndDetokenize(std::span<const TokenId> token_ids,
                                                  bool skip_special_tokens,
                                                  const LoadedModel& model,
                                                  const MemoryReserver& reserve_memory) {
  RETURN_IF_ERROR(CheckFieldSize("token_ids", token_ids.size(), kMaxDetokenizedTokens, "entries"));
  const int vocab_size = std::max(model.config.vocab_size, model.tokenizer->vocab_size());
  RETURN_IF_ERROR(CheckTokenIds("token_ids", token_ids, vocab_size));
  int64_t text_bytes = 0;
  for (const TokenId token_id : token_ids) {
    // An invalid byte at either end of a token can become a U+FFFD of 3 bytes.
    text_bytes += std::ssize(model.tokenizer->DecodeTokenBytes(token_id, skip_special_tokens)) + 4;
  }
  // While a string reallocates, its old and new buffers total up to 3 * text_bytes.
  RETURN_IF_ERROR(ReserveBytes(reserve_memory, 3 * text_bytes));
  return model.tokenizer->Decode(token_ids, skip_special_tokens);
}

}  // namespace caravan
