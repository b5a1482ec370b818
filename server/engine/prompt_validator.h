#pragma once

// The validation of a client's text, messages and token ids. request_validator.h lists the errors.

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "scheduler/request_params.h"
#include "server/engine/generation_request.h"
#include "server/engine/loaded_model.h"
#include "server/limits.h"

namespace caravan {

// Sets params.prompt and, for `messages`, the parsing of the output. Requires params.sampling.
absl::Status ValidatePrompt(const GenerationRequest& request, const LoadedModel& model,
                            const MemoryReserver& reserve_memory, RequestParams& params);

// The model's tokenizer, with the limits that apply to a client's input.
absl::StatusOr<std::vector<TokenId>> ValidateAndTokenize(
    absl::string_view text, bool add_special_tokens, const LoadedModel& model,
    const MemoryReserver& reserve_memory = nullptr);
absl::StatusOr<std::vector<TokenId>> ValidateAndTokenizeChat(
    const ChatRequest& chat, bool add_special_tokens, const LoadedModel& model,
    const MemoryReserver& reserve_memory = nullptr);
absl::StatusOr<std::string> ValidateAndDetokenize(std::span<const TokenId> token_ids,
                                                  bool skip_special_tokens,
                                                  const LoadedModel& model,
                                                  const MemoryReserver& reserve_memory = nullptr);

// Fails if `chat` has no messages but sets a field that requires them.
absl::Status CheckChatFieldsHaveMessages(const ChatRequest& chat);

absl::Status CheckTokenIds(absl::string_view field, std::span<const TokenId> token_ids,
                           int vocab_size);

// Encodes `text`, and checks that the model has an embedding for each token.
absl::StatusOr<std::vector<TokenId>> TokenizeField(absl::string_view field, absl::string_view text,
                                                   bool add_special_tokens,
                                                   const LoadedModel& model);

}  // namespace caravan
