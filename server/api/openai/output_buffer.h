#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scheduler/request_params.h"
#include "server/engine/request_output.h"

namespace caravan {

// For each position, the token at that position and then its `num_alternatives` alternatives.
struct LogprobTable {
  void AppendSample(const SampleResult& sample);
  int num_positions() const {
    return entries.empty() ? 0 : entries.size() / (1 + num_alternatives);
  }

  int num_alternatives = 0;
  std::vector<TokenLogprob> entries;
};

struct ChoiceOutput {
  // False for a choice that has no new output.
  bool has_output() const { return !token_ids.empty() || finish_reason != FinishReason::kNone; }

  std::string reasoning;
  std::string text;
  std::vector<ToolCall> tool_calls;
  std::vector<TokenId> token_ids;
  LogprobTable logprobs;
  FinishReason finish_reason = FinishReason::kNone;
};

// The output of one prompt since the previous message.
struct PromptOutput {
  std::vector<ChoiceOutput> choices;  // [n]
  LogprobTable prompt_logprobs;       // Starts at the prompt's second token.
  Usage usage;                        // Cumulative.
};

// The Builder of a GenerationResponder. It buffers no JSON, which is ten times as large, and which
// would be formatted on the output thread that all requests share.
class OpenAiOutputBuffer {
 public:
  using Response = PromptOutput;

  OpenAiOutputBuffer(const RequestParams& params, bool is_scoring_only);

  bool empty() const { return output_.choices.empty(); }
  int64_t buffered_bytes() const { return buffered_bytes_; }
  int64_t EstimateAppendedBytes(const RequestOutput& output) const;
  void AppendOutput(const RequestOutput& output);
  PromptOutput TakeMessage();

 private:
  int num_sequences_;
  int num_logprobs_;
  int num_prompt_logprobs_;
  bool is_scoring_only_;
  PromptOutput output_;
  int64_t buffered_bytes_ = 0;
};

}  // namespace caravan
