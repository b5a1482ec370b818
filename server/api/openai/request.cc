#include "server/api/openai/request.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/ordered_json.h"
#include "base/status.h"
#include "server/api/openai/chat_fields.h"
#include "server/api/openai/constraint_fields.h"
#include "server/api/openai/error.h"
#include "server/api/openai/field_reader.h"
#include "server/api/openai/kv_transfer_params.h"
#include "server/engine/request_id.h"
#include "server/engine/request_validator.h"

namespace caravan {
namespace {

constexpr int kDefaultCompletionTokens = 16;

// Each priority up to this magnitude maps to a distinct float from 0 to 1.
constexpr int kMaxPriorityMagnitude = 1 << 23;

// Like FieldReader::ReadBody, and also checks the member `model`. If that names an adapter, it is
// stored in a non-null `adapter`.
absl::Status ReadBodyForModel(absl::string_view body, const LoadedModel& model,
                              FieldReader::Visitor read_members, std::string* adapter = nullptr) {
  std::string model_name;
  RETURN_IF_ERROR(FieldReader::ReadBody(body, [&](FieldReader& root) {
    read_members(root);
    root["model"].ReadValue(model_name);
  }));
  if (model_name.empty() || model_name == model.name) return absl::OkStatus();
  if (adapter != nullptr) *adapter = model_name;
  return CheckModelName(model_name, model);
}

void ReadSamplingFields(FieldReader& root, GenerationRequest::Sampling& sampling) {
  root["temperature"].ReadValue(sampling.temperature);
  root["top_k"].ReadValue(sampling.top_k);
  root["top_p"].ReadValue(sampling.top_p);
  root["min_p"].ReadValue(sampling.min_p);
  root["repetition_penalty"].ReadValue(sampling.repetition_penalty);
  root["presence_penalty"].ReadValue(sampling.presence_penalty);
  root["frequency_penalty"].ReadValue(sampling.frequency_penalty);

  FieldReader seed = root["seed"];
  seed.ReadValue(sampling.seed);
  // As in vLLM and llama.cpp, -1 requests a random seed.
  if (sampling.seed == std::numeric_limits<uint64_t>::max() && !seed.json().is_number_unsigned()) {
    sampling.seed.reset();
  }

  root["logit_bias"].ReadMembers([&](absl::string_view key, FieldReader& bias) {
    auto& [token_id, value] = sampling.logit_bias.emplace_back();
    // Only the canonical form is accepted, so that two keys cannot name one token.
    if (!absl::SimpleAtoi(key, &token_id) || key != absl::StrCat(token_id)) {
      return bias.SetError("has a key that is not a token id");
    }
    bias.RequireValue().ReadValue(value);
  });
}

// vLLM's priority is an integer whose default is 0, and a lower value is scheduled earlier.
void ReadPriority(FieldReader field, std::optional<float>& priority) {
  if (field.is_null()) return;
  int value = 0;
  field.ReadValue(value);
  if (std::abs(value) > kMaxPriorityMagnitude) {
    field.SetTypeError(absl::StrFormat("from -%1$d to %1$d", kMaxPriorityMagnitude));
  }
  priority = static_cast<float>(0.5 - 0.5 * value / kMaxPriorityMagnitude);
}

void ReadGenerationFields(FieldReader& root, GenerationRequest& generation) {
  root["max_tokens"].ReadValue(generation.max_tokens);
  root["min_tokens"].ReadValue(generation.min_tokens);
  root["ignore_eos"].ReadValue(generation.ignore_eos);
  root["n"].ReadValue(generation.n);
  FieldReader stop = root["stop"];
  stop.is_string() ? stop.ReadValue(generation.stop.emplace_back())
                   : stop.ReadValue(generation.stop);
  root["stop_token_ids"].ReadValue(generation.stop_token_ids);
  root["bad_words"].ReadValue(generation.bad_words);
  root["add_special_tokens"].ReadValue(generation.add_special_tokens);
  root["cache_salt"].ReadValue(generation.cache_salt);
  ReadPriority(root["priority"], generation.priority);
  ReadSamplingFields(root, generation.sampling);
  ReadConstraintFields(root, generation.constraint);
}

void ReadResponseOptions(FieldReader& root, OpenAiResponseOptions& options) {
  root["stream"].ReadValue(options.stream);
  root["stream_options"].ReadObject([&](FieldReader& stream_options) {
    stream_options["include_usage"].ReadValue(options.include_usage);
    stream_options["continuous_usage_stats"].ReadValue(options.continuous_usage_stats);
    stream_options["include_obfuscation"].RequireOneOf({"false"});
    if (!options.stream && (options.include_usage || options.continuous_usage_stats)) {
      stream_options.SetError("requires stream to be true");
    }
  });
  root["return_token_ids"].ReadValue(options.return_token_ids);
  root["return_tokens_as_token_ids"].ReadValue(options.return_tokens_as_token_ids);
  root["prompt_logprobs"].ReadValue(options.prompt_logprobs);
  if (options.stream && options.prompt_logprobs) {
    root["prompt_logprobs"].SetError("requires stream to be false");
  }
}

// Accepts the values of other servers' fields that do not change the response.
void CheckFieldsWithoutEffect(FieldReader& root, int num_sequences) {
  // Identifiers for a hosted service's abuse monitoring and cache routing.
  for (const char* key : {"user", "safety_identifier", "prompt_cache_key"}) {
    std::string identifier;
    root[key].ReadValue(identifier);
  }
  root["best_of"].RequireOneOf({absl::StrCat(num_sequences)});
  root["length_penalty"].RequireOneOf({"1"});
  for (const char* key : {"use_beam_search", "include_stop_str_in_output", "store"}) {
    root[key].RequireOneOf({"false"});
  }
  for (const char* key : {"skip_special_tokens", "spaces_between_special_tokens"}) {
    root[key].RequireOneOf({"true"});
  }
  // vllm-router adds these defaults to the requests that it forwards.
  for (const char* key : {"no_stop_trim", "return_hidden_states"})
    root[key].RequireOneOf({"false"});
  for (const char* key : {"separate_reasoning", "stream_reasoning"})
    root[key].RequireOneOf({"true"});
  for (const char* key : {"metadata", "logits_processors", "vllm_xargs"}) {
    root[key].RequireEmpty();
  }
}

void ReadPrompt(FieldReader& field, OpenAiPrompt& prompt) {
  if (!field.is_string() && !field.is_array()) {
    return field.SetTypeError("a string or an array of token ids");
  }
  field.is_string() ? field.ReadValue(prompt.text) : field.ReadValue(prompt.token_ids);
  if (prompt.text.empty() && prompt.token_ids.empty()) field.SetError("is empty");
}

void ReadCompletionFields(FieldReader& root, OpenAiRequest& request) {
  FieldReader prompt = root["prompt"];
  const OrderedJson& json = prompt.RequireValue().json();
  if (!json.is_array() || json.empty() || json.front().is_number()) {
    ReadPrompt(prompt, request.prompts.emplace_back());
  } else if (json.size() > kMaxPromptsPerRequest) {
    prompt.SetError(
        absl::StrFormat("has %d prompts, but the limit is %d", json.size(), kMaxPromptsPerRequest));
  } else {
    prompt.ReadElements(
        [&](FieldReader& element) { ReadPrompt(element, request.prompts.emplace_back()); });
  }
  root["suffix"].RequireEmpty();
  root["echo"].ReadValue(request.options.echo);
  root["logprobs"].ReadValue(request.options.logprobs);
  if (!request.generation.max_tokens) request.generation.max_tokens = kDefaultCompletionTokens;
}

void ReadChatCompletionFields(FieldReader& root, const LoadedModel& model, OpenAiRequest& request) {
  request.prompts.emplace_back();
  ReadChatFields(root, model, request.generation.chat);
  root["include_reasoning"].ReadValue(request.options.include_reasoning);

  FieldReader limit = root["max_completion_tokens"];
  const std::optional<int> max_tokens = request.generation.max_tokens;
  limit.ReadValue(request.generation.max_tokens);
  if (max_tokens && max_tokens != request.generation.max_tokens) {
    limit.SetTypeError(absl::StrCat("equal to max_tokens, which is ", *max_tokens));
  }
  if (!limit.is_null() && request.generation.max_tokens < 1) limit.SetTypeError("1 or more");

  bool has_logprobs = false;
  int num_top_logprobs = 0;
  root["logprobs"].ReadValue(has_logprobs);
  root["top_logprobs"].ReadValue(num_top_logprobs);
  if (has_logprobs) {
    request.options.logprobs = num_top_logprobs;
  } else if (num_top_logprobs != 0) {
    root["top_logprobs"].SetError("requires logprobs to be true");
  }

  root["echo"].RequireOneOf({"false"});
  root["modalities"].RequireOneOf({R"(["text"])"});
  root["prompt_cache_retention"].RequireOneOf({R"("in_memory")"});
  root["service_tier"].RequireOneOf({R"("auto")", R"("default")"});
  root["verbosity"].RequireOneOf({R"("medium")"});
}

void SetLogprobCounts(const OpenAiResponseOptions& options, GenerationRequest& generation) {
  generation.logprobs = options.logprobs;
  generation.prompt_logprobs = options.prompt_logprobs;
  // A max_tokens of 0 is valid only with prompt_logprobs. A negative count stays, and is rejected.
  const bool scores_prompt = options.echo && (options.logprobs || generation.max_tokens == 0);
  if (scores_prompt && options.prompt_logprobs.value_or(0) >= 0) {
    generation.prompt_logprobs =
        std::max(options.prompt_logprobs.value_or(0), options.logprobs.value_or(0));
  }
}

}  // namespace

absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(OpenAiEndpoint endpoint, absl::string_view body,
                                                 const LoadedModel& model,
                                                 std::string& request_id) {
  OpenAiRequest request = {.options = {.endpoint = endpoint}};
  std::string body_request_id;
  const absl::Status status = ReadBodyForModel(
      body, model,
      [&](FieldReader& root) {
        root["request_id"].ReadValue(body_request_id);
        ReadGenerationFields(root, request.generation);
        ReadResponseOptions(root, request.options);
        ReadKvTransferParams(root, model, request);
        CheckFieldsWithoutEffect(root, request.generation.n.value_or(1));
        if (endpoint == OpenAiEndpoint::kCompletions) {
          ReadCompletionFields(root, request);
        } else {
          ReadChatCompletionFields(root, model, request);
        }
      },
      &request.options.adapter);
  request.generation.adapter = request.options.adapter;
  RETURN_IF_ERROR(
      AttachErrorDetails(ValidateRequestId("request_id", body_request_id), "request_id"));
  if (!body_request_id.empty()) request_id = std::move(body_request_id);
  RETURN_IF_ERROR(status);
  if (request.options.returns_kv_transfer_params) RemoveDecodeOnlyFields(request);
  SetLogprobCounts(request.options, request.generation);
  ApplySamplingDefaults(model.config.sampling_defaults, request.generation.sampling);
  return request;
}

absl::StatusOr<OpenAiTokenizeRequest> ParseTokenizeRequest(absl::string_view body,
                                                           const LoadedModel& model) {
  OpenAiTokenizeRequest request;
  RETURN_IF_ERROR(ReadBodyForModel(body, model, [&](FieldReader& root) {
    root["add_special_tokens"].ReadValue(request.add_special_tokens);
    root["return_token_strs"].ReadValue(request.return_token_strs);
    if (root["messages"].is_null()) return root["prompt"].RequireValue().ReadValue(request.prompt);
    root["prompt"].RequireEmpty("set only one of prompt and messages");
    ReadChatFields(root, model, request.chat);
  }));
  return request;
}

absl::StatusOr<std::vector<TokenId>> ParseDetokenizeRequest(absl::string_view body,
                                                            const LoadedModel& model) {
  std::vector<TokenId> token_ids;
  RETURN_IF_ERROR(ReadBodyForModel(
      body, model, [&](FieldReader& root) { root["tokens"].RequireValue().ReadValue(token_ids); }));
  return token_ids;
}

absl::Status CheckModelName(absl::string_view name, const LoadedModel& model) {
  constexpr size_t kMaxNameBytes = 256;
  if (name == model.name || model.adapters->HasAdapter(name)) return absl::OkStatus();
  return AttachErrorDetails(
      absl::NotFoundError(absl::StrFormat(
          R"(the model "%s" does not exist; this server has "%s"%s)", name.substr(0, kMaxNameBytes),
          model.name,
          model.adapters->max_bytes() > 0 ? " and the adapters that /v1/models lists" : "")),
      "model", "model_not_found");
}

absl::Status TranslateValidationError(const absl::Status& status, OpenAiEndpoint endpoint,
                                      std::optional<int> prompt_index) {
  if (!absl::IsInvalidArgument(status)) return status;
  const absl::string_view message = absl::StripPrefix(status.message(), "sampling.");
  const size_t field_length = std::min(
      message.size(), message.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.[]"));
  std::string field(message.substr(0, field_length));
  const absl::string_view problem = message.substr(field_length);
  const bool starts_with_field = std::ranges::any_of(
      std::initializer_list<absl::string_view>{":", " is ", " has ", " must "},
      [&](absl::string_view separator) { return absl::StartsWith(problem, separator); });
  if (!starts_with_field) return status;

  if (field == "prompt_token_ids" || field == "text") field = "prompt";
  if (field == "prompt" && prompt_index) absl::StrAppend(&field, "[", *prompt_index, "]");
  if (field == "token_ids") field = "tokens";
  if (field == "kv_peer") field = "kv_transfer_params";
  if (field == "logprobs" && endpoint == OpenAiEndpoint::kChatCompletions) field = "top_logprobs";
  // Clients such as agents shorten a conversation when they receive this code.
  const bool exceeds_context = absl::EndsWith(problem, "and the output requires at least 1");
  return AttachErrorDetails(InvalidArgument("%s%s", field, problem), field,
                            exceeds_context ? "context_length_exceeded" : "");
}

}  // namespace caravan
