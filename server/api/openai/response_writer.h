#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/api/openai/json_text.h"
#include "server/api/openai/logprobs_writer.h"
#include "server/api/openai/output_buffer.h"
#include "server/api/openai/request.h"

namespace caravan {

// Formats the response to one generation request. Choice i of prompt p has the index p * n + i. The
// writer and each argument must outlive the returned fragments.
class OpenAiResponseWriter {
 public:
  OpenAiResponseWriter(const OpenAiResponseOptions& options, const LoadedModel& model,
                       absl::string_view request_id);

  // Call once for each prompt, before any output. `prompt` has the text only with `echo`, and the
  // token ids only with `echo` or `return_token_ids`.
  void AddPrompt(OpenAiPrompt prompt, int num_choices);

  // The JSON object of a response that is not streamed, from the whole output of every prompt.
  JsonFragments GenerateResponse(std::span<const PromptOutput> outputs);

  // The server-sent events for the new output of one prompt.
  JsonFragments GenerateEvents(int prompt_index, const PromptOutput& output);
  JsonFragments GenerateFinalEvents() const;

 private:
  struct ChoiceState {
    int num_tool_calls = 0;
    int64_t text_offset = 0;
  };

  struct PromptState {
    OpenAiPrompt prompt;
    std::vector<ChoiceState> choices;
    Usage usage;
    bool has_sent_event = false;
  };

  // The contents of one choice object.
  struct ChoiceView {
    int prompt_index;
    int sequence_index;
    const ChoiceOutput& output;
    // Non-null in the choice's first object, which has its role or its echoed prompt.
    const LogprobTable* prompt_logprobs;
  };

  bool is_chat() const { return options_.endpoint == OpenAiEndpoint::kChatCompletions; }

  JsonFragments GenerateChoice(ChoiceView choice);
  JsonFragments GenerateChatMessage(ChoiceView choice);
  JsonFragments GenerateToolCalls(const std::vector<ToolCall>& calls, ChoiceState& state) const;
  JsonFragments GenerateLogprobs(ChoiceView choice);
  // vLLM's members "prompt_token_ids" and "prompt_logprobs", each after a comma, if requested.
  JsonFragments GeneratePromptMembers(int prompt_index, const LogprobTable& prompt_logprobs) const;

  void UpdateUsage(int prompt_index, const Usage& usage);
  std::string FormatUsageMember() const;
  std::string FormatEventEnd() const;

  const OpenAiResponseOptions options_;
  const LogprobsWriter logprobs_writer_;
  std::string prefix_;              // Each event or response has this prefix before its choices.
  std::string kv_transfer_member_;  // After a comma. Empty unless the request asked for it.
  std::vector<PromptState> prompts_;
  Usage total_usage_;
};

}  // namespace caravan
