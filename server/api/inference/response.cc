#include "server/api/inference/response.h"

#include <algorithm>
#include <span>
#include <utility>

#include "server/api/output_size.h"
#include "server/api/token_text.h"

namespace caravan {
namespace {

// Message is v1::TokenLogprob or v1::TopLogprob. `tokenizer` may be null.
template <typename Message>
void FillLogprob(TokenId token_id, float logprob, const Tokenizer* tokenizer, Message& message) {
  message.set_token_id(token_id);
  message.set_logprob(logprob);
  if (tokenizer == nullptr) return;
  message.set_bytes(GetTokenBytes(*tokenizer, token_id));
  message.set_text(SanitizeUtf8(message.bytes()));
}

void FillLogprobs(const SampleResult& sample, int num_top_logprobs, const Tokenizer* tokenizer,
                  v1::TokenLogprob& message) {
  FillLogprob(sample.chosen.token, sample.chosen.logprob, tokenizer, message);
  for (const auto& [token_id, logprob] : std::span(sample.top).first(num_top_logprobs)) {
    FillLogprob(token_id, logprob, tokenizer, *message.add_top());
  }
}

// Returns a bound on the heap memory of the `text` and `bytes` fields that FillLogprobs sets.
int64_t EstimateLogprobTextBytes(const SampleResult& sample, int num_top_logprobs,
                                 const Tokenizer& tokenizer) {
  if (num_top_logprobs == kNoLogprobs) return 0;
  const auto estimate_token_bytes = [&](TokenId token_id) {
    // Two string objects. In `text`, a byte can become a U+FFFD of 3 bytes.
    return 128 + 4 * std::ssize(GetTokenBytes(tokenizer, token_id));
  };
  int64_t num_bytes = estimate_token_bytes(sample.chosen.token);
  for (int rank = 0; rank < num_top_logprobs; ++rank) {
    num_bytes += estimate_token_bytes(sample.top[rank].token);
  }
  return num_bytes;
}

void FillToolCall(const ToolCall& call, v1::ToolCall& message) {
  message.set_id(call.id);
  message.set_type("function");
  message.mutable_function()->set_name(call.name);
  message.mutable_function()->set_arguments(call.arguments);
}

void FillTiming(const RequestTiming& timing, v1::Timing& message) {
  const auto get_elapsed_seconds = [&](const std::optional<absl::Time>& time) {
    return time ? absl::ToDoubleSeconds(*time - timing.arrival_time) : 0;
  };
  message.set_queue_seconds(get_elapsed_seconds(timing.first_scheduled_time));
  message.set_first_token_seconds(get_elapsed_seconds(timing.first_token_time));
  message.set_total_seconds(get_elapsed_seconds(timing.last_token_time));
}

v1::FinishReason ToProtoFinishReason(FinishReason reason) {
  if (reason == FinishReason::kNone) return v1::FINISH_REASON_UNSPECIFIED;
  if (reason == FinishReason::kToolCalls) return v1::FINISH_REASON_TOOL_CALLS;
  return reason == FinishReason::kStop ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH;
}

}  // namespace

InferenceResponseBuilder::InferenceResponseBuilder(const ValidatedRequest& request,
                                                   bool split_messages,
                                                   const Tokenizer* logprob_tokenizer)
    : request_id_(request.params.request_id),
      split_messages_(split_messages),
      is_scoring_only_(request.is_scoring_only),
      logprob_tokenizer_(logprob_tokenizer),
      num_logprobs_(request.params.num_logprobs),
      num_prompt_logprobs_(request.params.num_prompt_logprobs),
      outputs_(request.params.num_sequences) {}

int64_t InferenceResponseBuilder::EstimateAppendedBytes(const RequestOutput& output) const {
  int64_t num_bytes = EstimateOutputBytes(output, num_logprobs_, num_prompt_logprobs_);
  if (logprob_tokenizer_ == nullptr) return num_bytes;
  for (const SampleResult& sample : output.prompt_logprobs) {
    num_bytes += EstimateLogprobTextBytes(sample, num_prompt_logprobs_, *logprob_tokenizer_);
  }
  for (const GeneratedToken& token : output.tokens) {
    num_bytes += EstimateLogprobTextBytes(token.sample, num_logprobs_, *logprob_tokenizer_);
  }
  return num_bytes;
}

void InferenceResponseBuilder::AppendOutput(const RequestOutput& output) {
  // Well under the 4 MiB that gRPC clients accept by default.
  constexpr int64_t kTargetMessageBytes = 1 << 20;
  if (split_messages_ && current_message_.serialized_bytes > kTargetMessageBytes) FinishMessage();
  current_message_.heap_bytes += EstimateAppendedBytes(output);

  for (const SampleResult& sample : output.prompt_logprobs) {
    FillLogprobs(sample, num_prompt_logprobs_, logprob_tokenizer_,
                 *current_message_.message.add_prompt_logprobs());
  }
  for (const GeneratedToken& token : output.tokens) AppendToken(token);
  if (is_scoring_only_ && output.final_status) AppendEmptyOutputs();

  v1::Usage& usage = *current_message_.message.mutable_usage();
  usage.set_prompt_tokens(output.usage.num_prompt_tokens);
  usage.set_cached_tokens(output.usage.num_cached_tokens);
  usage.set_output_tokens(output.usage.num_output_tokens);
  usage.set_reasoning_tokens(output.usage.num_reasoning_tokens);
  if (output.final_status) FillTiming(output.timing, *current_message_.message.mutable_timing());
}

void InferenceResponseBuilder::SetPromptTokenIds(std::span<const TokenId> token_ids) {
  current_message_.message.mutable_prompt_token_ids()->Add(token_ids.begin(), token_ids.end());
  current_message_.heap_bytes += static_cast<int64_t>(token_ids.size_bytes());
  current_message_.serialized_bytes += static_cast<int64_t>(token_ids.size_bytes());
}

void InferenceResponseBuilder::AppendToken(const GeneratedToken& token) {
  constexpr int kBytesPerEntry = 12;
  current_message_.serialized_bytes +=
      token.text.size() + token.reasoning.size() + kBytesPerEntry * (2 + num_logprobs_);
  v1::Output*& output = outputs_[token.sequence_index];
  if (output == nullptr) output = current_message_.message.add_outputs();
  output->set_index(token.sequence_index);
  output->mutable_text()->append(token.text);
  output->add_token_ids(token.sample.chosen.token);
  if (!token.reasoning.empty()) output->mutable_reasoning()->append(token.reasoning);
  for (const ToolCall& call : token.tool_calls) {
    v1::ToolCall& message = *output->add_tool_calls();
    FillToolCall(call, message);
    current_message_.serialized_bytes += message.ByteSizeLong();
  }
  if (num_logprobs_ != kNoLogprobs) {
    v1::TokenLogprob& message = *output->add_logprobs();
    FillLogprobs(token.sample, num_logprobs_, logprob_tokenizer_, message);
    if (logprob_tokenizer_ != nullptr) current_message_.serialized_bytes += message.ByteSizeLong();
  }
  output->set_finish_reason(ToProtoFinishReason(token.finish_reason));
}

void InferenceResponseBuilder::AppendEmptyOutputs() {
  for (int index = 0; index < outputs_.size(); ++index) {
    v1::Output& output = *current_message_.message.add_outputs();
    output.set_index(index);
    output.set_finish_reason(v1::FINISH_REASON_LENGTH);
  }
}

void InferenceResponseBuilder::FinishMessage() {
  finished_heap_bytes_ += current_message_.heap_bytes;
  finished_messages_.push_back(std::exchange(current_message_, {}));
  std::ranges::fill(outputs_, nullptr);
}

v1::GenerateResponse InferenceResponseBuilder::TakeMessage() {
  if (finished_messages_.empty()) FinishMessage();
  Response message = std::move(finished_messages_.front().message);
  finished_heap_bytes_ -= finished_messages_.front().heap_bytes;
  finished_messages_.pop_front();
  message.set_request_id(request_id_);
  return message;
}

}  // namespace caravan
