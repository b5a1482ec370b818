#include "server/api/openai/response_writer.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/api/openai/kv_transfer_params.h"
#include "server/engine/loaded_model.h"

namespace caravan {
namespace {

using std::ranges::elements_of;

absl::string_view QuoteFinishReason(FinishReason reason) {
  if (reason == FinishReason::kNone) return "null";
  if (reason == FinishReason::kToolCalls) return R"("tool_calls")";
  return reason == FinishReason::kStop ? R"("stop")" : R"("length")";
}

}  // namespace

OpenAiResponseWriter::OpenAiResponseWriter(const OpenAiResponseOptions& options,
                                           const LoadedModel& model, absl::string_view request_id)
    : options_(options), logprobs_writer_(*model.tokenizer, options.return_tokens_as_token_ids) {
  const absl::string_view chat_type = options.stream ? "chat.completion.chunk" : "chat.completion";
  prefix_ = absl::StrCat(
      options.stream ? "data: " : "", R"({"id":")", is_chat() ? "chatcmpl-" : "cmpl-",
      EscapeJsonText(request_id), R"(","object":")", is_chat() ? chat_type : "text_completion",
      R"(","created":)", absl::ToUnixSeconds(absl::Now()), R"(,"model":)",
      QuoteJsonText(options.adapter.empty() ? model.name : options.adapter), R"(,"choices":[)");
  if (options.returns_kv_transfer_params) {
    kv_transfer_member_ = R"(,"kv_transfer_params":)" + FormatKvTransferParams(model);
  }
}

void OpenAiResponseWriter::AddPrompt(OpenAiPrompt prompt, int num_choices) {
  prompts_.push_back({std::move(prompt), std::vector<ChoiceState>(num_choices)});
}

JsonFragments OpenAiResponseWriter::GenerateResponse(std::span<const PromptOutput> outputs) {
  co_yield prefix_;
  for (int prompt_index = 0; prompt_index < outputs.size(); ++prompt_index) {
    const PromptOutput& output = outputs[prompt_index];
    UpdateUsage(prompt_index, output.usage);
    for (int i = 0; i < output.choices.size(); ++i) {
      if (prompt_index > 0 || i > 0) co_yield ",";
      co_yield elements_of(
          GenerateChoice({prompt_index, i, output.choices[i], &output.prompt_logprobs}));
    }
  }
  co_yield "]";
  if (is_chat()) co_yield elements_of(GeneratePromptMembers(0, outputs[0].prompt_logprobs));
  co_yield absl::StrCat(FormatUsageMember(), kv_transfer_member_, "}");
}

JsonFragments OpenAiResponseWriter::GenerateEvents(int prompt_index, const PromptOutput& output) {
  const bool is_first_output = !std::exchange(prompts_[prompt_index].has_sent_event, true);
  // Each choice's first event has no output, and so precedes this output's tokens in the usage.
  if (is_first_output && (is_chat() || options_.echo || options_.return_token_ids)) {
    UpdateUsage(prompt_index, {.num_prompt_tokens = output.usage.num_prompt_tokens,
                               .num_cached_tokens = output.usage.num_cached_tokens});
    const ChoiceOutput empty_output;
    for (int i = 0; i < output.choices.size(); ++i) {
      co_yield prefix_;
      co_yield elements_of(
          GenerateChoice({prompt_index, i, empty_output, &output.prompt_logprobs}));
      co_yield "]";
      if (is_chat() && i == 0) {
        co_yield elements_of(GeneratePromptMembers(prompt_index, output.prompt_logprobs));
      }
      co_yield FormatEventEnd();
    }
  }
  UpdateUsage(prompt_index, output.usage);
  for (int i = 0; i < output.choices.size(); ++i) {
    if (!output.choices[i].has_output()) continue;
    co_yield prefix_;
    co_yield elements_of(
        GenerateChoice({prompt_index, i, output.choices[i], /*prompt_logprobs=*/nullptr}));
    co_yield "]" + FormatEventEnd();
  }
}

JsonFragments OpenAiResponseWriter::GenerateFinalEvents() const {
  if (options_.include_usage) co_yield absl::StrCat(prefix_, "]", FormatUsageMember(), "}\n\n");
  co_yield "data: [DONE]\n\n";
}

JsonFragments OpenAiResponseWriter::GenerateChoice(ChoiceView choice) {
  const PromptState& state = prompts_[choice.prompt_index];
  const bool is_first_object = choice.prompt_logprobs != nullptr;
  co_yield absl::StrCat(R"({"index":)",
                        choice.prompt_index * state.choices.size() + choice.sequence_index);
  if (is_chat()) {
    co_yield elements_of(GenerateChatMessage(choice));
  } else {
    co_yield R"(,"text":")";
    if (is_first_object) co_yield elements_of(GenerateEscapedText(state.prompt.text));
    co_yield elements_of(GenerateEscapedText(choice.output.text));
    co_yield "\"";
    if (is_first_object) {
      co_yield elements_of(GeneratePromptMembers(choice.prompt_index, *choice.prompt_logprobs));
    }
  }
  if (options_.return_token_ids) {
    co_yield R"(,"token_ids":)";
    co_yield elements_of(GenerateTokenIdArray(choice.output.token_ids));
  }
  co_yield R"(,"logprobs":)";
  if (options_.logprobs) co_yield elements_of(GenerateLogprobs(choice));
  co_yield absl::StrCat(options_.logprobs ? "" : "null", R"(,"finish_reason":)",
                        QuoteFinishReason(choice.output.finish_reason), "}");
}

JsonFragments OpenAiResponseWriter::GenerateChatMessage(ChoiceView choice) {
  const ChoiceOutput& output = choice.output;
  const bool has_reasoning = options_.include_reasoning && !output.reasoning.empty();
  co_yield options_.stream ? R"(,"delta":{)" : R"(,"message":{"refusal":null,)";
  if (choice.prompt_logprobs != nullptr) co_yield R"("role":"assistant",)";
  if (has_reasoning) {
    // Clients read either `reasoning` or `reasoning_content`.
    for (const absl::string_view member : {R"("reasoning":")", R"("reasoning_content":")"}) {
      co_yield std::string(member);
      co_yield elements_of(GenerateEscapedText(output.reasoning));
      co_yield "\",";
    }
  }
  if (!output.tool_calls.empty()) {
    ChoiceState& state = prompts_[choice.prompt_index].choices[choice.sequence_index];
    co_yield elements_of(GenerateToolCalls(output.tool_calls, state));
  }
  if (output.text.empty() && (!output.tool_calls.empty() || (has_reasoning && options_.stream))) {
    co_yield R"("content":null})";
    co_return;
  }
  co_yield R"("content":")";
  co_yield elements_of(GenerateEscapedText(output.text));
  co_yield "\"}";
}

JsonFragments OpenAiResponseWriter::GenerateToolCalls(const std::vector<ToolCall>& calls,
                                                      ChoiceState& state) const {
  absl::string_view separator = R"("tool_calls":[)";
  for (const ToolCall& call : calls) {
    co_yield absl::StrCat(std::exchange(separator, ","), "{");
    if (options_.stream) co_yield absl::StrCat(R"("index":)", state.num_tool_calls++, ",");
    co_yield absl::StrCat(R"("id":)", QuoteJsonText(call.id),
                          R"(,"type":"function","function":{"name":)", QuoteJsonText(call.name),
                          R"(,"arguments":")");
    co_yield elements_of(GenerateEscapedText(call.arguments));
    co_yield "\"}}";
  }
  co_yield "],";
}

JsonFragments OpenAiResponseWriter::GenerateLogprobs(ChoiceView choice) {
  if (is_chat()) return logprobs_writer_.GenerateChatLogprobs(choice.output.logprobs);
  PromptState& state = prompts_[choice.prompt_index];
  std::optional<LogprobsWriter::EchoedPrompt> prompt;
  if (options_.echo && choice.prompt_logprobs != nullptr) {
    prompt.emplace(state.prompt.token_ids.front(), *choice.prompt_logprobs);
  }
  return logprobs_writer_.GenerateCompletionLogprobs(
      prompt, choice.output.logprobs, *options_.logprobs,
      state.choices[choice.sequence_index].text_offset);
}

JsonFragments OpenAiResponseWriter::GeneratePromptMembers(
    int prompt_index, const LogprobTable& prompt_logprobs) const {
  if (options_.return_token_ids) {
    co_yield R"(,"prompt_token_ids":)";
    co_yield elements_of(GenerateTokenIdArray(prompts_[prompt_index].prompt.token_ids));
  }
  if (options_.prompt_logprobs) {
    co_yield R"(,"prompt_logprobs":)";
    co_yield elements_of(
        logprobs_writer_.GeneratePromptLogprobs(prompt_logprobs, *options_.prompt_logprobs));
  }
}

void OpenAiResponseWriter::UpdateUsage(int prompt_index, const Usage& usage) {
  const Usage previous = std::exchange(prompts_[prompt_index].usage, usage);
  total_usage_.num_prompt_tokens += usage.num_prompt_tokens - previous.num_prompt_tokens;
  total_usage_.num_cached_tokens += usage.num_cached_tokens - previous.num_cached_tokens;
  total_usage_.num_output_tokens += usage.num_output_tokens - previous.num_output_tokens;
  total_usage_.num_reasoning_tokens += usage.num_reasoning_tokens - previous.num_reasoning_tokens;
}

std::string OpenAiResponseWriter::FormatUsageMember() const {
  const Usage& usage = total_usage_;
  return absl::StrCat(R"(,"usage":{"prompt_tokens":)", usage.num_prompt_tokens,
                      R"(,"completion_tokens":)", usage.num_output_tokens, R"(,"total_tokens":)",
                      int64_t{usage.num_prompt_tokens} + usage.num_output_tokens,
                      R"(,"prompt_tokens_details":{"cached_tokens":)", usage.num_cached_tokens,
                      is_chat()
                          ? absl::StrCat(R"(},"completion_tokens_details":{"reasoning_tokens":)",
                                         usage.num_reasoning_tokens)
                          : "",
                      "}}");
}

std::string OpenAiResponseWriter::FormatEventEnd() const {
  if (options_.continuous_usage_stats) return FormatUsageMember() + "}\n\n";
  return options_.include_usage ? ",\"usage\":null}\n\n" : "}\n\n";
}

}  // namespace caravan
