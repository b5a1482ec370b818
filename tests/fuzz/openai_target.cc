// Fuzzes the JSON bodies of the OpenAI API. An accepted request must satisfy the engine's
// preconditions, and each error and response must be valid JSON.

#include <algorithm>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/ordered_json.h"
#include "server/api/openai/error.h"
#include "server/api/openai/request.h"
#include "server/api/openai/response_writer.h"
#include "server/engine/request_validator.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/request_checks.h"

namespace caravan {
namespace {

void CheckOpenAiError(const absl::Status& status) {
  if (status.ok()) return;
  CheckOrAbort(GetHttpStatusCode(status) == 400 || GetHttpStatusCode(status) == 404);
  CheckOrAbort(ParseOrderedJson(FormatOpenAiError(status)).ok());
}

// Returns one token for each sequence, whose text and ids come from `input` and the prompt.
PromptOutput MakePromptOutput(const RequestParams& params, absl::string_view input) {
  SampleResult sample = {.chosen = {params.prompt.back(), -1}};
  for (int rank = 0; rank < sample.top.size(); ++rank) {
    sample.top[rank] = {params.prompt[rank % params.prompt.size()], -1.0F - rank};
  }
  RequestOutput output;
  if (params.num_prompt_logprobs != kNoLogprobs) {
    output.prompt_logprobs.assign(params.prompt.size() - 1, sample);
  }
  const std::string text(input.substr(0, 64));
  for (int index = 0; index < params.num_sequences; ++index) {
    output.tokens.push_back({.sequence_index = index,
                             .sample = sample,
                             .text = index % 2 == 0 ? text : "",
                             .finish_reason = FinishReason::kStop,
                             .reasoning = text,
                             .tool_calls = std::vector<ToolCall>(index % 3, {text, text, text})});
  }
  OpenAiOutputBuffer buffer(params, /*is_scoring_only=*/false);
  buffer.AppendOutput(output);
  return buffer.TakeMessage();
}

void CheckOpenAiResponse(const OpenAiResponseOptions& options, RequestParams params,
                         const LoadedModel& model, absl::string_view input) {
  params.num_sequences = std::min(params.num_sequences, 3);
  OpenAiResponseWriter writer(options, model, /*request_id=*/input.substr(0, 64));
  writer.AddPrompt({.token_ids = params.prompt}, params.num_sequences);
  const PromptOutput output = MakePromptOutput(params, input);
  std::string response;
  for (const std::string& fragment :
       options.stream ? writer.GenerateEvents(0, output) : writer.GenerateResponse({&output, 1})) {
    response += fragment;
  }
  for (const absl::string_view line : absl::StrSplit(response, '\n', absl::SkipEmpty())) {
    CheckOrAbort(ParseOrderedJson(absl::StripPrefix(line, "data: ")).ok());
  }
}

void FuzzOpenAiBody(absl::string_view input) {
  static const LoadedModel model = MakeModelWithoutWeights();
  CheckOpenAiError(ParseTokenizeRequest(input, model).status());
  CheckOpenAiError(ParseDetokenizeRequest(input, model).status());
  for (const auto endpoint : {OpenAiEndpoint::kCompletions, OpenAiEndpoint::kChatCompletions}) {
    std::string request_id;
    absl::StatusOr<OpenAiRequest> request = ParseOpenAiRequest(endpoint, input, model, request_id);
    CheckOpenAiError(request.status());
    if (!request.ok()) continue;
    request->generation.prompt = request->prompts.back().text;
    request->generation.prompt_token_ids = request->prompts.back().token_ids;
    const absl::StatusOr<RequestParams> params = ValidateRequest(request->generation, model);
    CheckRequestParams(params, model);
    CheckOpenAiError(TranslateValidationError(params.status(), endpoint));
    if (params.ok()) CheckOpenAiResponse(request->options, *params, model, input);
  }
}

std::vector<std::string> MakeOpenAiSeeds() {
  return {R"({"prompt": [[1, 2], [3]], "echo": true, "logprobs": 2, "prompt_logprobs": 3, "n": 2,
              "best_of": 2, "max_tokens": 0, "return_token_ids": true, "suffix": ""})",
          R"({"prompt": "Hi", "stream": true, "stop": ["x"], "seed": -1, "priority": 3, "top_k": 5,
              "stream_options": {"include_usage": true, "continuous_usage_stats": true},
              "temperature": 1, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2, "user": "u",
              "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"4": 1}, "model": "",
              "min_tokens": 1, "ignore_eos": true, "stop_token_ids": [3], "bad_words": ["no"],
              "cache_salt": "s", "request_id": "r", "structured_outputs": {"choice": ["a"]}})",
          R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]},
                {"role": "assistant", "reasoning": "r", "tool_calls": [{"id": "1",
                 "type": "function", "function": {"name": "f", "arguments": "{}"}}]},
                {"role": "tool", "tool_call_id": "1", "content": "2"}],
              "tools": [{"type": "function", "function": {"name": "f", "strict": true,
                         "parameters": {"type": "object"}}}],
              "tool_choice": {"type": "function", "function": {"name": "f"}}, "n": 3,
              "logprobs": true, "top_logprobs": 2, "max_completion_tokens": 5})",
          R"({"messages": [{"role": "developer", "content": "Hi"}], "stream": true,
              "chat_template_kwargs": {"a": 1}, "reasoning_effort": "none", "response_format":
              {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1]}}}})",
          R"({"prompt": "Hi", "add_special_tokens": false, "return_token_strs": true})",
          R"({"tokens": [1, 2]})"};
}

}  // namespace

FuzzTarget MakeOpenAiTarget() { return {FuzzOpenAiBody, MakeOpenAiSeeds}; }

}  // namespace caravan
