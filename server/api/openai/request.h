#pragma once

// Translates the JSON bodies of the OpenAI API. ValidateRequest checks the values, so these
// functions check only types, and the fields that GenerationRequest lacks.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "server/api/openai/endpoint.h"
#include "server/engine/generation_request.h"

namespace caravan {

struct LoadedModel;

inline constexpr int kMaxPromptsPerRequest = 256;

// The fields that affect only the form of the response.
struct OpenAiResponseOptions {
  OpenAiEndpoint endpoint = OpenAiEndpoint::kCompletions;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage_stats = false;
  bool echo = false;
  bool include_reasoning = true;
  bool return_token_ids = false;
  bool return_tokens_as_token_ids = false;
  // Each is a number of alternatives for every token, and is unset if none is requested.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  std::string adapter;  // Replaces the model's name, unless it is empty.
  bool returns_kv_transfer_params = false;
};

struct OpenAiPrompt {
  std::string text;
  std::vector<TokenId> token_ids;
};

struct OpenAiRequest {
  GenerationRequest generation;       // Without `prompt` and `prompt_token_ids`.
  std::vector<OpenAiPrompt> prompts;  // For a chat, one empty prompt.
  OpenAiResponseOptions options;
};

// A valid `request_id` field replaces `request_id`, even if another field is invalid.
absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(OpenAiEndpoint endpoint, absl::string_view body,
                                                 const LoadedModel& model, std::string& request_id);

struct OpenAiTokenizeRequest {
  std::optional<std::string> prompt;  // Unset if `chat` has messages.
  ChatRequest chat;
  std::optional<bool> add_special_tokens;
  bool return_token_strs = false;
};

absl::StatusOr<OpenAiTokenizeRequest> ParseTokenizeRequest(absl::string_view body,
                                                           const LoadedModel& model);
absl::StatusOr<std::vector<TokenId>> ParseDetokenizeRequest(absl::string_view body,
                                                            const LoadedModel& model);

// NOT_FOUND unless `name` is the name of `model` or of one of its adapters.
absl::Status CheckModelName(absl::string_view name, const LoadedModel& model);

// Replaces the GenerationRequest field at the start of a validation error with the name that it has
// in `endpoint`, and attaches the error object's `param` and `code`. `prompt_index` is set for one
// of several prompts.
absl::Status TranslateValidationError(const absl::Status& status, OpenAiEndpoint endpoint,
                                      std::optional<int> prompt_index = std::nullopt);

}  // namespace caravan
