#include "server/api/openai/output_buffer.h"

#include <algorithm>
#include <utility>

namespace caravan {

void LogprobTable::AppendSample(const SampleResult& sample) {
  entries.push_back(sample.chosen);
  entries.insert(entries.end(), sample.top.begin(), sample.top.begin() + num_alternatives);
}

OpenAiOutputBuffer::OpenAiOutputBuffer(const RequestParams& params, bool is_scoring_only)
    : num_sequences_(params.num_sequences),
      num_logprobs_(params.num_logprobs),
      num_prompt_logprobs_(params.num_prompt_logprobs),
      is_scoring_only_(is_scoring_only) {}

int64_t OpenAiOutputBuffer::EstimateAppendedBytes(const RequestOutput& output) const {
  static_assert(kNoLogprobs == -1);
  int64_t num_bytes =
      output.prompt_logprobs.size() * (1 + num_prompt_logprobs_) * sizeof(TokenLogprob);
  for (const GeneratedToken& token : output.tokens) {
    num_bytes += sizeof(TokenId) + token.reasoning.size() + token.text.size() +
                 (1 + num_logprobs_) * sizeof(TokenLogprob);
    for (const ToolCall& call : token.tool_calls) {
      num_bytes += sizeof(call) + call.id.size() + call.name.size() + call.arguments.size();
    }
  }
  return 2 * num_bytes;  // Each container grows by doubling.
}

void OpenAiOutputBuffer::AppendOutput(const RequestOutput& output) {
  buffered_bytes_ += EstimateAppendedBytes(output);
  output_.choices.resize(num_sequences_);
  output_.usage = output.usage;
  output_.prompt_logprobs.num_alternatives = std::max(0, num_prompt_logprobs_);
  for (const SampleResult& sample : output.prompt_logprobs) {
    output_.prompt_logprobs.AppendSample(sample);
  }
  for (const GeneratedToken& token : output.tokens) {
    ChoiceOutput& choice = output_.choices[token.sequence_index];
    choice.reasoning += token.reasoning;
    choice.text += token.text;
    choice.tool_calls.append_range(token.tool_calls);
    choice.token_ids.push_back(token.sample.chosen.token);
    choice.finish_reason = token.finish_reason;
    if (num_logprobs_ == kNoLogprobs) continue;
    choice.logprobs.num_alternatives = num_logprobs_;
    choice.logprobs.AppendSample(token.sample);
  }
  if (!is_scoring_only_ || !output.final_status) return;
  for (ChoiceOutput& choice : output_.choices) choice.finish_reason = FinishReason::kLength;
}

PromptOutput OpenAiOutputBuffer::TakeMessage() {
  buffered_bytes_ = 0;
  return std::exchange(output_, {});
}

}  // namespace caravan
